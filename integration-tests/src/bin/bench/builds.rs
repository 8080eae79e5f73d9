//! This binary and the released one, which `make released` builds, behind one interface.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use integration_tests::Scene;

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/released/walpost");

#[derive(Clone, Copy)]
pub enum Build {
    Released,
    This,
}

impl Build {
    pub fn demand_released() {
        assert!(Path::new(RELEASED).is_file(), "the released binary is not built; run `make released`");
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Released => "Released",
            Self::This => "This build",
        }
    }

    pub fn command(self, scene: &Scene, arguments: &[&str]) -> Command {
        let own = scene.command(arguments);
        let Self::Released = self else { return own };
        let mut released = Command::new(RELEASED);
        let variables = own.get_envs().filter_map(|(name, value)| Some((name, value?)));
        released.args(own.get_args()).env_clear().envs(variables).stdin(Stdio::null());
        released
    }
}
