//! `bench [PART...]`: times the release binary against real servers. docs/performance.md has the method.

mod drain;
mod latency;
mod measure;
mod rig;

use rig::Rig;

type Part = (&'static str, fn(&Rig));

const PARTS: [Part; 2] = [("drain", drain::run), ("latency", latency::run)];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|name| PARTS.iter().all(|(known, _)| known != name)) {
        eprintln!("there is no part {unknown}; there are: {}", PARTS.map(|(name, _)| name).join(" "));
        std::process::exit(2);
    }
    let rig = Rig::start();
    for (name, part) in
        PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
    {
        println!("\n## {name}\n");
        part(&rig);
    }
}
