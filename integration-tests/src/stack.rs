//! Calls the `stack` script, and sees to it that no server outlives this process.

use std::{
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("walpost-").tempdir().unwrap().keep();
    // PostgreSQL may run as another user.
    std::fs::set_permissions(&root, PermissionsExt::from_mode(0o711)).unwrap();
    run(stack("down-after").arg(&root).arg(std::process::id().to_string()));
    root
});

pub fn stack(action: &str) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/stack/stack"));
    command.arg(action);
    command
}

/// Returns what the command printed, and fails if it does.
#[track_caller]
pub(crate) fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.trim().to_owned()
}

/// A new path, at which nothing exists yet.
pub fn scratch(kind: &str) -> PathBuf {
    ROOT.join(unique(kind))
}

pub(crate) fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{prefix}{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn free_port() -> u16 {
    run(&mut stack("port")).parse().unwrap()
}
