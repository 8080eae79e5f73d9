//! A running `walpost`, and what it has printed.

use std::{
    fs::{self, File},
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{DEADLINE, holds_within, scratch};

/// The binary that was built beside this one, or `WALPOST_BINARY`.
pub fn binary() -> Command {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let own = std::env::current_exe().unwrap();
        let built =
            own.ancestors().skip(1).take(2).map(|dir| dir.join("walpost")).find(|path| path.is_file());
        std::env::var_os("WALPOST_BINARY")
            .map(PathBuf::from)
            .or(built)
            .expect("walpost is not built; use the Makefile's targets")
    });
    let mut command = Command::new(&*PATH);
    command
        .env_clear()
        .envs(std::env::var_os("RUST_LOG").map(|filter| ("RUST_LOG", filter)))
        .stdin(Stdio::null());
    command
}

pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

#[derive(Debug)]
pub struct Finished {
    /// Negative for a signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let (stdout, stderr) = (scratch("out"), scratch("err"));
        let child = command
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    /// Waits until the log has `text`.
    #[track_caller]
    pub fn says(mut self, text: &str) -> Self {
        self.await_log(text, 1);
        self
    }

    #[track_caller]
    pub fn await_log(&mut self, text: &str, times: usize) {
        holds_within(DEADLINE, || self.log().matches(text).count() >= times || !self.is_running());
        assert!(self.log().matches(text).count() >= times, "walpost did not say {text:?} {times} time(s)");
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    /// The most resident memory so far, in bytes; `None` once the process has ended.
    pub fn peak_memory(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        line.split_whitespace().next()?.parse().ok().map(|kilobytes: u64| kilobytes * 1024)
    }

    #[track_caller]
    pub fn wait(mut self) -> Finished {
        assert!(holds_within(DEADLINE, || !self.is_running()), "walpost did not exit");
        let status = self.child.wait().unwrap();
        Finished {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.log(),
        }
    }

    /// Sends SIGTERM, and demands exit 0.
    #[track_caller]
    pub fn stop(mut self) -> Finished {
        assert!(self.is_running(), "walpost had exited by itself");
        self.signal(Signal::SIGTERM);
        self.wait().exits(0)
    }

    /// Sends SIGKILL to a process that must still be running.
    #[track_caller]
    pub fn kill(mut self) {
        assert!(self.is_running(), "walpost had exited by itself");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "--- the log of process {} ends:\n{}",
                self.pid(),
                &log[log.ceil_char_boundary(log.len().saturating_sub(6000))..]
            );
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "the exit code, after:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Demands `text` on stdout or stderr.
    #[track_caller]
    pub fn saying(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "{text:?} is not in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error} in:\n{}{}", self.stdout, self.stderr))
    }
}
