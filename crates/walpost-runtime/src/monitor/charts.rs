//! The charts and tables of the status page.

use std::collections::VecDeque;

/// How many samples a chart keeps.
pub const CHART_SAMPLES: usize = 300;

/// What a chart's samples measure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Count,
    /// The source is a counter, and the chart shows its growth from sample to sample.
    PerSecond,
    Seconds,
    Bytes,
}

/// A chart on the status page.
#[derive(Clone, Debug)]
pub struct Chart {
    pub title: &'static str,
    pub unit: Unit,
    /// Oldest first, a second apart.
    pub samples: VecDeque<Option<f64>>,
}

/// A table on the status page.
#[derive(Clone, Debug, Default)]
pub struct Panel {
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

type Source = Box<dyn FnMut() -> Option<f64> + Send>;

/// A chart, and where its samples come from.
pub(super) struct Sampler {
    pub chart: Chart,
    source: Source,
    previous: Option<f64>,
}

impl Sampler {
    pub fn new(title: &'static str, unit: Unit, source: Source) -> Self {
        Self { chart: Chart { title, unit, samples: VecDeque::new() }, source, previous: None }
    }

    pub fn sample(&mut self) {
        let mut sample = (self.source)();
        if let (Unit::PerSecond, Some(total)) = (self.chart.unit, sample) {
            sample = self.previous.map(|previous| total - previous);
            self.previous = Some(total);
        }
        if self.chart.samples.len() == CHART_SAMPLES {
            self.chart.samples.pop_front();
        }
        self.chart.samples.push_back(sample);
    }
}
