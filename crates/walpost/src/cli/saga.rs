//! The arguments of `walpost saga`.

use clap::{Args, Subcommand, builder::PossibleValuesParser};
use walpost_saga::{SagaId, operate::STATUSES};

use super::{Format, Http, Target};

#[derive(Args)]
#[command(after_help = "Without a command, it coordinates until stopped.

Examples:
  walpost saga --config walpost.toml
  walpost saga list --config walpost.toml --status stuck
  walpost saga retry --config walpost.toml 019cb2f4-6a10-7c1e-9d52-0f6b1a7e3c44")]
pub struct Arguments {
    #[command(subcommand)]
    pub action: Option<Action>,
    #[command(flatten)]
    pub http: Http,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Subcommand)]
pub enum Action {
    /// List sagas, newest first
    #[command(after_help = "Example:\n  walpost saga list --config walpost.toml --status stuck")]
    List {
        /// [default: all that are in flight]
        #[arg(long, env = "WALPOST_STATUS", value_parser = PossibleValuesParser::new(STATUSES))]
        status: Option<String>,
        /// The most to list
        #[arg(long, env = "WALPOST_LIMIT", default_value_t = 100)]
        limit: u32,
    },
    /// Print one saga with its log
    #[command(after_help = "Example:\n  walpost saga show --config walpost.toml ID --json")]
    Show { id: SagaId },
    /// Give a stuck saga a new round of attempts
    #[command(after_help = "Example:\n  walpost saga retry --config walpost.toml ID")]
    Retry { id: SagaId },
    /// Compensate a saga that has not passed its point of no return
    #[command(after_help = "Example:\n  walpost saga abort --config walpost.toml ID")]
    Abort { id: SagaId },
}
