//! Lists and dismisses gaps.

use walpost_core::{
    Error, Result,
    formats::{log, state::Gap},
};
use walpost_kafka::{Cluster, Refusals, Sink, checkpoints};

use crate::Relay;

impl Relay {
    /// The open gaps, oldest first.
    pub async fn gaps(&self) -> Result<Vec<Gap>> {
        open_gaps(&Cluster::connect(&(self.kafka)()?).await?).await
    }

    /// Closes the gaps without a repair, and returns them.
    pub async fn dismiss_gaps(&self, ids: &[u32], refusals: &mut Refusals) -> Result<Vec<Gap>> {
        let cluster = Cluster::connect(&(self.kafka)()?).await?;
        let mut gaps = open_gaps(&cluster).await?;
        if let Some(unknown) = ids.iter().find(|id| gaps.iter().all(|gap| gap.id != **id)) {
            return Err(Error::config(format!("there is no open gap {unknown}"))
                .help("`walpost gaps list` shows them"));
        }
        gaps.retain(|gap| ids.contains(&gap.id));
        let mut sink = Sink::beside(&cluster, "gaps", refusals).await?;
        sink.commit(gaps.iter().map(|gap| log::close_gap(gap.id)).collect()).await?;
        Ok(gaps)
    }
}

/// Without a checkpoint nothing is known, which must not pass for there being no gaps.
async fn open_gaps(cluster: &Cluster) -> Result<Vec<Gap>> {
    match checkpoints::peek(cluster).await?.stored {
        Some(Ok(state)) => Ok(state.gaps),
        _ => Err(Error::config(format!(
            "Kafka has no readable checkpoint of relay {}, so its gaps are not known",
            cluster.kafka.name
        ))
        .help("check --kafka, --slot and --name; `walpost status` says more")),
    }
}
