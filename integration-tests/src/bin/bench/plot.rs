//! Draws the race as bars, each with the spread of its runs.

use crate::measure::{Runs, grouped};

const LABELS: f64 = 320.0;
const BARS: f64 = 400.0;
const ROW: usize = 24;

pub fn draw(charts: &[(String, Vec<(String, Runs)>)], path: &str) {
    let fastest =
        charts.iter().flat_map(|(_, bars)| bars).map(|(_, runs)| runs.rate(1.0)).fold(0.0, f64::max);
    let (mut body, mut y) = (String::new(), 0);
    for (title, bars) in charts {
        y += ROW + 8;
        body += &format!("<text x='12' y='{y}' font-weight='bold'>{title}</text>\n");
        for (name, runs) in bars {
            y += ROW;
            let [low, median, high] = [0.0, 0.5, 1.0].map(|share| runs.rate(share) / fastest * BARS);
            let colour = if name.starts_with("walpost") { "#2a6fdb" } else { "#aab2bf" };
            body += &format!(
                "<g transform='translate({LABELS} {y})'><text x='-8' text-anchor='end'>{name}</text>\
                 <rect y='-13' width='{median:.0}' height='17' fill='{colour}'/><path d='M{low:.0} -4.5H{high:.0}' stroke='#1c2430'/>\
                 <text x='{:.0}'>{}</text></g>\n",
                high + 6.0,
                grouped(runs.rate(0.5))
            );
        }
    }
    let size = format!("width='{}' height='{}'", LABELS + BARS + 80.0, y + 16);
    let svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' {size} font-family='sans-serif' font-size='13' fill='#1c2430'>\n<rect {size} fill='#fff'/>\n{body}</svg>\n"
    );
    std::fs::write(path, svg).unwrap();
}
