//! What regions start with, and what keeps a run from starting.

use crate::support::*;

fn seeded(region: &str) -> Lev {
    Lev::new(&format!("r = {{ kind = 'pinned', {region} }}\n[stages.a]\navailable_tools = ['write_file']\n[stages.b]"))
}

#[test]
fn each_form_of_seed_fills_its_region() {
    let cases = [
        ("{ files = ['a.md', 'absent.md', 'src/b.rs'] }", "--- a.md ---\nA\n\n--- src/b.rs ---\nB"),
        ("{ glob = 'src/*.rs' }", "--- src/b.rs ---\nB"),
        ("{ glob = '**/*.rs' }", "--- src/b.rs ---\nB\n\n--- src/deep/c.rs ---\nC"),
        ("{ glob = 'blueprint:docs/*' }", "--- blueprint:docs/own.md ---\nOWN"),
        ("{ command = 'cat a.md | wc -c' }", "1\n"),
        ("{ tool = 'read_file', args = { path = 'a.md' } }", "--- read_file ---\nA"),
        ("{ tools = [{ name = 'list_dir', args = { path = 'src/deep' } }, 'shell'] }", "--- list_dir ---\nc.rs (1B)"),
        ("'task_input'", "the task"),
    ];
    for (seed, content) in cases {
        let lev = seeded(&format!("seed = {seed}"));
        [("a.md", "A"), ("src/b.rs", "B"), ("src/deep/c.rs", "C")]
            .iter()
            .for_each(|(name, content)| lev.put(name, content));
        put(&lev.root.join("probe/docs/own.md"), "OWN");
        lev.run(&[]).exits(0);
        assert_has(lev.model.last().system(), &format!("## r\n{content}\n\n## stage"));
    }
}

#[test]
fn a_seed_that_fails_warns_and_a_required_one_stops_the_start() {
    for (seed, flags) in [
        ("{ command = 'touch made' }", "--yolo"),
        ("{ command = 'ls' }", "--no-seed-commands"),
        ("{ command = 'false' }", "-v"),
        ("{ tool = 'read_file', args.path = 'no' }", "-v"),
    ] {
        let lev = seeded(&format!("seed = {seed}"));
        assert_has(lev.run(&[flags]).exits(0).stderr, "region `r` starts empty");
        assert_eq!(lev.get("made"), None);
        let lev = seeded(&format!("seed = {seed}, required = true"));
        lev.run(&[flags]).exits(78);
        assert!(lev.run_directories().is_empty());
    }
}

#[test]
fn a_seed_never_leaves_its_directory() {
    for seed in [
        "files = ['../home/.leviath/config.toml']",
        "glob = '../home/**'",
        "files = ['link']",
        "files = ['blueprint:../home/x']",
        "glob = '/etc/*'",
    ] {
        let lev = seeded(&format!("seed = {{ {seed} }}"));
        std::os::unix::fs::symlink(lev.data().join("config.toml"), lev.work.join("link")).unwrap();
        assert_has(lev.run(&[]).exits(78).stderr, "leads outside");
    }
}

#[test]
fn a_long_seed_is_cut_and_says_so() {
    let lev = seeded("max_tokens = 50, seed = { files = ['long'] }");
    lev.put("long", "x".repeat(5000));
    assert_has(lev.run(&[]).exits(0).stderr, "was cut");
    assert_has(lev.model.last().system(), "[...truncated]");
}

#[test]
fn a_tool_seed_can_be_refreshed_for_each_stage() {
    let lev = seeded("seed = { tool = 'list_dir', refresh = 'Each_Stage' }");
    lev.model.on("a", [write("new.txt", "x")]);
    lev.run(&["--yolo"]).exits(0);
    assert_eq!(
        ["a", "b"].map(|stage| lev.model.seen(stage).pop().unwrap().system().contains("new.txt")),
        [false, true]
    );
}

#[test]
fn an_input_must_fit_every_stage_that_shows_it() {
    let lev = Lev::new(
        "task = { kind = 'pinned' }\n[stages.a]\n[stages.b]\ncontext.regions.task = { kind = 'pinned', max_tokens = 1 }",
    );
    assert_has(lev.run(&[]).exits(2).stderr, "--task is 2 tokens (8 bytes), and its region `task` holds 1");
}

#[test]
fn unmet_dependencies_are_listed_with_their_remedies() {
    let dependency = |keys: &str| format!("[[dependencies]]\n{keys}\n");
    let needs = [
        "name = 'sh'\nkind = 'binary'\ncommand = 'sh'",
        "name = 'db'\nkind = 'env'\nvar = 'DB'\nremedy = 'Ask ops.'",
        "name = 'x'\nkind = 'binary'\ncommand = 'no-such'",
    ];
    let lev = Lev::new(&format!("[stages.a]\n{}", needs.map(dependency).concat()));
    assert_has(lev.run(&[]).exits(78).stderr, "fix: db: Ask ops.; x: put `no-such` on PATH");
    assert_has(lev.exec(&["validate", "../probe"]).exits(0).stdout, "needs sh: met");
}

#[test]
fn a_blueprint_that_needs_what_is_absent_is_refused_before_any_call() {
    let cases = [
        ("[stages.a]\nhooks.on_stage_enter = 'x.rhai'", "Rhai scripts"),
        ("r = { kind = 'custom', script = 'x.rhai' }\n[stages.a]", "Rhai scripts"),
        ("[stages.a]\navailable_tools = ['github__get_issue']", "MCP servers"),
        ("[stages.a]\n[sandbox]\nkind = 'container'\nimage = 'x'", "a sandbox"),
        ("[stages.a]\n[sandbox]\nnetwork = false", "a sandbox"),
        ("[stages.a]\n[security]", "taint tracking"),
        ("[stages.a]\navailable_tools = ['context_attach']", "attachments"),
    ];
    for (blueprint, feature) in cases {
        let lev = Lev::new(blueprint);
        put(&lev.root.join("probe/x.rhai"), "");
        assert_has(
            lev.run(&["--yolo"]).exits(78).stderr,
            &format!("needs {feature}, which this version of lev does not have"),
        );
        assert_has(lev.exec(&["validate", "../probe"]).exits(1).stdout, "[unsupported-feature]");
        assert_eq!(lev.model.count(), 0);
    }
}
