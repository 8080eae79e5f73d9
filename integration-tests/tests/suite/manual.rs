//! Keeps the docs in step with the binary.

use std::fs;

use integration_tests::*;

/// The page's sections whose heading holds `heading`, each up to the next heading of any level.
#[track_caller]
fn section(page: &str, heading: &str) -> String {
    let text = fs::read_to_string(format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut found = String::new();
    let mut in_code = false;
    let mut in_section = false;
    for line in text.lines() {
        if line.starts_with("```") {
            in_code = !in_code;
        } else if line.starts_with('#') && !in_code {
            in_section = line.contains(heading);
        }
        if in_section {
            found += line;
            found += "\n";
        }
    }
    assert!(!found.is_empty(), "{page} has no heading with {heading}");
    found
}

/// What the manual says of a command and its subcommands.
fn docs_of(command: &[&str]) -> String {
    match command.first() {
        None => section("commands.md", "# Commands"),
        Some(&"import") => section("migrating-from-debezium.md", "Import the connector"),
        Some(&"inbox") => section("inbox.md", "# The inbox"),
        Some(&"saga") => {
            ["# Sagas", "How a saga moves", "Metrics"].map(|heading| section("sagas.md", heading)).concat()
        }
        Some(name) => section("commands.md", &format!("`walpost {name}")),
    }
}

/// Whether `text` has the flag itself, and not only a longer one that starts like it.
fn names_flag(text: &str, flag: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-')
        .any(|word| word.strip_prefix("--") == Some(flag))
}

fn walpost(arguments: &[&str]) -> Finished {
    Process::spawn(binary().args(arguments)).wait()
}

#[test]
fn every_command_and_flag_is_documented_and_every_flag_has_a_variable() {
    let shared = section("commands.md", "Flags that the commands share");
    let mut open = vec![Vec::new()];
    while let Some(command) = open.pop() {
        let words: Vec<&str> = command.iter().map(String::as_str).collect();
        let help = walpost(&[&words[..], &["--help"]].concat()).exits(0).stdout;
        let docs = docs_of(&words);
        assert!(
            words.is_empty() || docs.contains(&format!("walpost {}", words.join(" "))),
            "the docs lack walpost {words:?}"
        );
        assert!(words.len() != 1 || help.contains("Example"), "{words:?} has no example");
        let flags = help.lines().filter_map(|line| {
            line.trim_start()
                .trim_start_matches("-y, ")
                .strip_prefix("--")
                .filter(|_| line.find('-') < Some(8))
        });
        for flag in flags.map(|rest| rest.split(' ').next().unwrap()) {
            assert!(
                names_flag(&docs, flag) || names_flag(&shared, flag),
                "the docs of {words:?} lack --{flag}"
            );
            assert!(
                help.contains(&format!("WALPOST_{}", flag.to_uppercase().replace('-', "_"))),
                "--{flag} has no variable"
            );
        }
        let listed =
            help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|name| !["", "help"].contains(name));
        open.extend(names.map(|name| [&command[..], &[name.to_owned()]].concat()));
    }
}

#[test]
fn every_config_key_is_documented() {
    let file = scratch("config");
    let parts = [
        ("", "configuration.md", "# Configuration"),
        ("[postgres]", "configuration.md", "`[postgres]`"),
        ("[kafka]", "configuration.md", "`[kafka]`"),
        ("[kafka.create_topics]", "configuration.md", "`[kafka]`"),
        ("[[outbox]]", "configuration.md", "`[[outbox]]`"),
        ("[[outbox]]\n[outbox.cloudevents]", "mapping.md", "CloudEvents"),
        ("[debezium]", "migrating-from-debezium.md", "`[debezium]`"),
        ("[[inbox]]", "inbox.md", "Config"),
        ("[[saga]]", "sagas.md", "Config"),
        ("[[saga]]\n[[saga.step]]", "sagas.md", "Config"),
        ("[[saga]]\n[[saga.step]]\n[saga.step.retry]", "sagas.md", "Config"),
    ];
    for (part, page, heading) in parts {
        let docs = section(page, heading);
        fs::write(&file, format!("{part}\nzzz = 1")).unwrap();
        let refusal = walpost(&["check", "--config", file.to_str().unwrap()]).exits(2).stderr;
        for key in
            refusal.lines().find_map(|line| line.trim().strip_prefix("known here: ")).unwrap().split(", ")
        {
            assert!(
                [format!("`{key}`"), format!("[{key}]")].iter().any(|written| docs.contains(written)),
                "{page} lacks {key} of {part} under {heading}"
            );
        }
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let page = fs::read_to_string(format!("{root}/docs/guarantees.md")).unwrap();
    let listing = Process::spawn(
        std::process::Command::new("grep")
            .args(["-rh", "fn ", "crates", "integration-tests", "--include=*.rs"])
            .current_dir(root),
    );
    let functions = listing.wait().exits(0).stdout;
    let named: Vec<_> = page
        .lines()
        .filter(|line| line.starts_with('|'))
        .filter_map(|line| line.rsplit('|').nth(1))
        .flat_map(|tests| tests.split('`').skip(1).step_by(2))
        .collect();
    assert!(named.len() > 65);
    for test in named.into_iter().filter(|name| !name.starts_with("make ")) {
        assert!(functions.contains(&format!("fn {test}(")), "there is no test {test}");
    }
}

#[test]
fn completions_and_the_man_page_know_every_command() {
    for kind in ["bash", "elvish", "fish", "zsh", "man"] {
        walpost(&["completions", kind]).exits(0).saying("teardown").saying("backfill");
    }
}
