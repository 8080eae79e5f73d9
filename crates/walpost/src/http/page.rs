//! The status page. It is drawn here and reloads itself, so it needs no script.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use walpost_runtime::{
    Monitor,
    monitor::{CHART_SAMPLES, Chart, Health, Panel, Unit},
};

use crate::output::{bytes, seconds};

pub fn render(title: &str, monitor: &Monitor) -> String {
    let health = monitor.health();
    let state = if health.healthy { "healthy" } else { "not healthy" };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="2";
                link rel="icon" href="data:,";
                title { (title) " · " (state) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "walpost " span { (title) } }
                    span #state .healthy[health.healthy] { (health.role.name()) ", " (state) }
                    @if let Some(since) = health.seconds_since_progress { p { "last progress " (since) " s ago" } }
                }
                (trouble(&health))
                div .charts { @for each in monitor.charts() { (chart(&each)) } }
                @for (title, each) in monitor.panels() { (panel(title, &each)) }
                footer { "walpost " (env!("CARGO_PKG_VERSION")) " · " a href="metrics" { "metrics" } " · " a href="healthz" { "healthz" } }
            }
        }
    };
    page.into_string()
}

fn trouble(health: &Health) -> Markup {
    html! {
        @if let Some(error) = &health.error {
            section #trouble {
                p { strong { (error.message) } }
                @for detail in &error.details { p { (detail) } }
                @if let Some(help) = &error.help { p { "What to do: " (help) } }
            }
        }
    }
}

fn chart(Chart { title, unit, samples }: &Chart) -> Markup {
    let shown = |value: f64| match unit {
        Unit::Count => format!("{value:.0}"),
        Unit::PerSecond => format!("{value:.0}/s"),
        Unit::Seconds => seconds(value),
        Unit::Bytes => bytes(value as u64),
    };
    let (highest, width) =
        (samples.iter().flatten().copied().fold(0.0, f64::max), samples.len().clamp(60, CHART_SAMPLES));
    let (mut line, mut joined) = (String::new(), false);
    for (x, sample) in (width - samples.len()..).zip(samples) {
        let y = sample.map(|value| 100.0 - 100.0 * value / highest.max(f64::MIN_POSITIVE));
        // A sample between two gaps is drawn as a dot.
        line.extend(y.map(|y| if joined { format!("L{x} {y:.1}") } else { format!("M{x} {y:.1}h0") }));
        joined = y.is_some();
    }
    html! {
        section {
            h2 { (title) }
            div .value { (samples.back().copied().flatten().map_or("–".into(), shown)) }
            svg viewBox={ "0 0 " (width - 1) " 100" } preserveAspectRatio="none" role="img" aria-label=(title) { path d=(line) {} }
            div .scale { span { (width) " s ago" } span { "highest " (shown(highest)) } span { "now" } }
        }
    }
}

fn panel(title: &str, Panel { columns, rows }: &Panel) -> Markup {
    html! {
        @if !rows.is_empty() {
            section {
                h2 { (title) }
                table {
                    tr { @for column in columns { th { (column) } } }
                    @for row in rows { tr { @for cell in row { td { (cell) } } } }
                }
            }
        }
    }
}
