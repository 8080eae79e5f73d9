//! The `walpost` binary: the command line, the config and what is printed. The work is in the
//! other crates.

mod cli;
mod commands;
mod config;
mod http;
mod output;

use std::io::{IsTerminal, Write};

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;
use walpost_core::{Error, ErrorKind, Result};

/// How a command ended that did its work.
pub enum Status {
    Done,
    /// It found something amiss.
    Finding,
}

fn main() -> ! {
    // A task's panic would pass for an error that can be retried. Nothing is lost by ending at once.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        walpost_kafka::ffi::exit_without_handlers(101)
    }));

    let cli = cli::Cli::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info,rdkafka=off"));
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    let as_json = matches!(cli.log_format, cli::LogFormat::Json);
    if as_json {
        logs.json().flatten_event(true).init();
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).init();
    }

    exit(match run(cli) {
        Ok(Status::Done) => 0,
        Ok(Status::Finding) => 1,
        Err(error) => {
            if as_json {
                eprintln!(
                    "{}",
                    serde_json::json!({ "timestamp": jiff::Timestamp::now(), "level": "ERROR", "message": error.to_string() })
                );
            } else {
                eprintln!("error: {error:#}");
            }
            match error.kind {
                ErrorKind::Transient => 1,
                ErrorKind::Config => 2,
                ErrorKind::Halt => 3,
            }
        }
    })
}

fn exit(code: i32) -> ! {
    std::io::stdout().flush().ok();
    walpost_kafka::ffi::exit_without_handlers(code)
}

fn run(cli: cli::Cli) -> Result<Status> {
    let unable = |error| Error::config(format!("cannot start: {error}"));
    // One thread: the walsender is the limit, and hand-overs between threads would only add latency.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(unable)?;
    let outcome =
        runtime.block_on(async { commands::run(cli.command, &stop_on_signal().map_err(unable)?).await });
    // A call to a broker that is down may still be waiting, and nothing depends on it.
    runtime.shutdown_background();
    outcome
}

fn stop_on_signal() -> std::io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => drop(guard),
            _ = interrupt.recv() => drop(guard),
        }
    });
    Ok(stop)
}
