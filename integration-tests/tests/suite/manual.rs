//! Keeps the docs in step with the binary.

use std::fs;

use integration_tests::*;

fn docs() -> String {
    let pages = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    pages
        .filter(|path| path.extension().is_some_and(|ending| ending == "md"))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect()
}

fn walpost(arguments: &[&str]) -> Finished {
    Process::spawn(binary().args(arguments)).wait()
}

#[test]
fn every_command_and_flag_is_documented_and_every_flag_has_a_variable() {
    let (docs, mut open) = (docs(), vec![Vec::new()]);
    while let Some(command) = open.pop() {
        let words: Vec<&str> = command.iter().map(String::as_str).collect();
        let help = walpost(&[&words[..], &["--help"]].concat()).exits(0).stdout;
        assert!(
            docs.contains(format!("walpost {}", words.join(" ")).trim()),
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
            assert!(docs.contains(&format!("`--{flag}")), "the docs lack --{flag}");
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
    let (docs, file) = (docs(), scratch("config"));
    let sections = [
        "",
        "[postgres]",
        "[kafka]",
        "[kafka.create_topics]",
        "[[outbox]]",
        "[[outbox]]\n[outbox.cloudevents]",
        "[debezium]",
        "[[inbox]]",
        "[[saga]]",
        "[[saga]]\n[[saga.step]]",
        "[[saga]]\n[[saga.step]]\n[saga.step.retry]",
    ];
    for section in sections {
        fs::write(&file, format!("{section}\nzzz = 1")).unwrap();
        let refusal = walpost(&["check", "--config", file.to_str().unwrap()]).exits(2).stderr;
        for key in
            refusal.lines().find_map(|line| line.trim().strip_prefix("known here: ")).unwrap().split(", ")
        {
            assert!(
                [format!("`{key}`"), format!("[{key}]")].iter().any(|written| docs.contains(written)),
                "the docs lack {key} of {section}"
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
