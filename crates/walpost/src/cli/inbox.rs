//! The arguments of `walpost inbox`.

use clap::{Args, builder::BoolishValueParser};

use super::{Http, Target};

#[derive(Args)]
#[command(after_help = "Examples:
  walpost inbox --config walpost.toml --http :9464
  walpost inbox --config walpost.toml --drain")]
pub struct Arguments {
    /// Apply what the topics hold now, and exit
    #[arg(long, env = "WALPOST_DRAIN", value_parser = BoolishValueParser::new())]
    pub drain: bool,
    #[command(flatten)]
    pub http: Http,
    #[command(flatten)]
    pub target: Target,
}
