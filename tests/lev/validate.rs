//! `lev validate`: refusals, findings and the drawing.

use crate::support::*;

fn verdict(lev: &Lev, manifest: &str) -> Value {
    lev.set_manifest(manifest);
    lev.exec(&["validate", "../probe", "--json"]).json()
}

#[test]
fn a_refusal_gives_the_line_the_key_and_the_fix() {
    let lev = Lev::new("");
    // The text after `[agent]` and `[stages.a]`, and what is said of it.
    let cases = [
        ("max_iteration = 3", ":3: `stages.a.max_iteration`: unknown key\n  fix: did you mean `max_iterations`?"),
        ("max_iterations = '5'", ":3: `stages.a.max_iterations`: expected a whole number, found string"),
        ("max_revisits = -1", "cannot be negative"),
        ("mode = 'Output'", "did you mean `output`?"),
        ("available_tools = [\n'shell',\n4]", ":5: `stages.a.available_tools[1]`: expected a string"),
        ("available_tools = ['@bultin']", "did you mean `@builtin`?"),
        ("system_prompt = “curly”", ":3: `system_prompt`: not valid TOML"),
        ("model.parameters.max_output_tokens = '140%'", "not a percentage"),
        ("input.accepts = ['image']", "not a media type"),
        ("tool_routing.overrides.shell = {}", "the table is empty"),
        ("tool_permissions.shell = 'alow'", "did you mean `allow`?"),
        ("hooks.on_error = '../x.rhai'", "cannot read the script"),
        ("required_tools = ['ask_user_text']", "required and not granted"),
        ("require_output = true", "[output-missing-submit-tool]"),
        ("context.hide = ['conversation']", "always visible"),
        ("context.hide = ['system']\ntool_routing.default_region = 'system'", "cannot see region `system`"),
        ("context.reset = ['sytem']", "did you mean `system`?"),
        ("mode = 'fan_out'", "needs one source of workers, not 0"),
        ("mode = 'fan_out'\nworker_stage = 'b'\n[stages.b]", "is not a worker"),
        (
            "[stages.a.transitions.bb]\n[stages.b]",
            ":3: `stages.a.transitions.bb`: there is no stage `bb`\n  fix: did you mean `b`?",
        ),
        ("transitions.a = {}", "set `max_revisits`"),
        ("transitions.b = {}\n[stages.b]\ntransitions.a = {}", "no terminal stage"),
        ("transitions.b.condition = 'stuck'\n[stages.b]", "needs a threshold"),
        ("transitions.b.stuck_after_minutes = 3\n[stages.b]", "only a `stuck` edge"),
        ("transitions.b.gate.require_regions = ['nope']\n[stages.b]", "there is no region `nope`"),
        ("transitions.b.gate.require_no_open_items = 'task'\n[stages.b]", "not a checklist"),
        ("transitions.b.gate.require_modifications = true\n[stages.b]", "no tool that modifies"),
        (
            "transitions.b = { transform = 'custom', transform_config.carry = ['nope'] }\n[stages.b]",
            "transform_config.carry",
        ),
        ("[context.regions]\nr = { kind = 'pinned', max_tokens = 30000 }", "leave 0 to work in"),
        ("[context.regions]\nr = { kind = 'custom' }", "`script` is missing"),
        ("[context.file_tracking]", "`files` is not a hashmap"),
        ("[[transforms]]\nmappings = [{ to_region = 'nope' }]", "is not in `[context.regions]`"),
        ("[sandbox]\nmount = ['a']\nmounts = ['b']", "differ"),
        ("[read_paths]\nallow = ['regex:/(']", "read_paths.allow[0]"),
        ("[mime_types.'a/b']\ntokens = {}", "exactly one rule"),
        ("[[dependencies]]\nname = 'd'\nkind = 'env'", "`var` is missing"),
        ("[[dependencies]]\nname = 'd'\nkind = 'env'\nvar = 'V'\ninstall.commands.linx = 'x'", "did you mean `linux`?"),
    ];
    for (text, said) in cases {
        let verdict = verdict(&lev, &format!("[agent]\n[stages.a]\n{text}"));
        assert_eq!(
            [&verdict["valid"], &verdict["blueprint"], &verdict["errors"]],
            [&json!(false), &Value::Null, &json!(1)],
            "{text}"
        );
        let error = verdict["error"].as_str().unwrap();
        assert!(error.starts_with("parse error: ") || error.starts_with("validation failed: "));
        [said, "probe/agent.leviath", "\n  fix: "].iter().for_each(|part| assert_has(error, part));
    }
    assert_eq!(lev.exec(&["validate", "nowhere", "--json"]).exits(1).json()["valid"], false);
}

#[test]
fn every_finding_has_its_trigger_and_a_clean_blueprint_has_none() {
    let lev = Lev::new("");
    let claude = "model = { provider = 'anthropic', model = 'claude-opus-5' }";
    let pair = "model.models = ['mock/m1', { provider = 'mock', model = 'm2' }]";
    let fan_out = "mode = 'fan_out'\nworker_stage = 'w'\non_worker_failure = 'fail_all'\n[stages.w]\nallow_as_worker = true\n[context.regions]\nr = {}";
    // Code, the text after `[stages.a]`, and config.
    let cases = [
        ("unknown-tool", "available_tools = ['reed_file']", ""),
        ("required-tool-not-granted", "available_tools = ['@mcp']\nrequired_tools = ['ask_user_text']", ""),
        ("orphan-stage-permission", "tool_permissions.shell = 'deny'", ""),
        (
            "output-stage-cannot-answer",
            "mode = 'output'\nmodel = { provider = 'mock', model = 'm2' }",
            "model_capabilities.m2.supports_tools = false",
        ),
        ("output-unreachable", "transitions = {}\n[stages.b]\nmode = 'output'", ""),
        ("fanout-worker-task-unheld", fan_out, ""),
        ("fanout-no-escape", fan_out, ""),
        ("unparseable-safe-command", "[safe_commands]\nshell = ['ls > x']", ""),
        ("unserved-model", "model = { provider = 'mock', model = 'm3' }", "model_providers.mock.serves = ['m1']"),
        ("retention-not-zero", pair, "providers.zero_retention = true"),
        (
            "retention-fallback-dropped",
            pair,
            "providers.zero_retention = true\nmodel_capabilities.m1.retention = 'zero'",
        ),
        ("agent-model-block-ignored", "[model]\nprovider = 'x'", ""),
        ("stage-missing-mode", "", ""),
        ("stage-missing-model", "", ""),
        ("stage-missing-max-iterations", "", ""),
        ("region-seed-not-understood", "[context.regions]\nr.seed = { caller_input = 'x' }", ""),
        ("renamed-key-superseded", "[sandbox]\npersist = true\nkeep_warm = true", ""),
        ("renamed-key", "[sandbox]\npersist = true", ""),
        ("routing-without-region-read", "available_tools = ['read_file']\ntool_routing = {}", ""),
        ("blocking-tool-in-autonomous-stage", "available_tools = ['@builtin']", ""),
        ("implicit-shell-policy", "available_tools = ['bash']", ""),
        ("blueprint-permission-clamped", "available_tools = ['bash']\ntool_permissions.shell = 'allow'", ""),
        ("output-shape-not-required", "output.format = 'json'", ""),
        ("output-stage-can-modify", "mode = 'output'\navailable_tools = ['edit_file']", ""),
        ("allow-complete-skips-output", "allow_complete = true\n[stages.b]\nmode = 'output'", ""),
        ("unreachable-stage", "transitions = {}\n[stages.b]", ""),
        (
            "cycle-without-max-revisits",
            "transitions = { b = {}, c = {} }\n[stages.b]\ntransitions.a = {}\n[stages.c]",
            "",
        ),
        ("dead-end-possible", "transitions.b = {}\n[stages.b]\nmax_revisits = 1", ""),
        (
            "compact-summarizes-deliverable",
            "transitions.b.transform = 'compact'\n[stages.b]\n[context.regions]\nr.required = true",
            "",
        ),
        ("required-region-unenforceable", "[context.regions]\nr.required = true", ""),
        ("unbounded-percentage-budget", &format!("{claude}\n[context.regions]\nr.budget = '30%'"), ""),
        ("unknown-model", "model = { provider = 'anthropic', model = 'claude-sonet-5' }", ""),
        ("catalog-unchecked", "model = { provider = 'own', model = 'x' }", "model_providers.own = {}"),
        ("no-reachable-provider", &format!("{claude}\n"), "fallback_model = 'x'\ndefault_provider = 'none'"),
        ("tool-accepts-ungranted", "tool_accepts.shell = ['image/*']", ""),
        ("mime-type-overrides-builtin", "[mime_types.'image/png']\ntext = true", ""),
        ("mime-unseen", &format!("{claude}\ninput.accepts = ['video/*']"), ""),
        ("broad-read-path", "[read_paths]\nallow = ['glob:/**']", ""),
        ("read-paths-declared", "[read_paths]\nallow = ['/srv']", ""),
        ("read-paths-not-granted", "[read_paths]\nallow = ['/srv']", ""),
        ("read-paths-grant-invalid", "[read_paths]\nallow = ['/srv']", "security.read_paths = ['glob:[']"),
        ("safe-commands-declared", "[safe_commands]\nshell = ['cargo test']", ""),
        ("command-seed", "[context.regions]\nr.seed.command = 'ls'", ""),
        ("tool-seed", "[context.regions]\nr.seed.tool = 'current_time'", ""),
        ("holds-under-yolo", "mode = 'interactive_points'\ninteraction_points = [{ unattended = 'ask' }]", ""),
        (
            "long-context-price",
            "model = { provider = 'openai', model = 'gpt-5.5' }\n[context.regions]\nr.budget = '50%'",
            "",
        ),
        ("key-has-no-effect", "max_workers = 3", ""),
        ("key-has-no-effect", "[tool_permissions]\nshel = 'deny'", ""),
        ("key-has-no-effect", "transitions.b.transform = 'custom'\n[stages.b]", ""),
        ("key-has-no-effect", "[context.regions]\nr = { kind = 'pinned', max_items = 3 }", ""),
        ("key-has-no-effect", "[compaction]\nmodle = 'x'", ""),
        ("key-has-no-effect", "context.regions.r.seed.literal = 'x'", ""),
    ];
    for (code, text, config) in cases {
        lev.configure(config);
        let verdict = verdict(&lev, &format!("[agent]\n[stages.a]\n{text}"));
        assert!(
            verdict["findings"].as_array().unwrap().iter().any(|finding| finding["code"] == code),
            "{code}: {verdict}"
        );
    }

    lev.set_config("providers.anthropic_api_key = 'key'");
    assert_has(
        lev.exec(&["validate", "log-analyzer", "--deny-warnings"]).exits(0).stdout,
        "valid: 0 errors, 0 warnings, 0 notes",
    );
    lev.set_manifest("[agent]\n[stages.a]\n[stages.b]\nmode = 'output'");
    assert_lacks(lev.exec(&["validate", "../probe"]).exits(0).stdout, "unreachable");
    lev.exec(&["validate", "../probe", "--deny-warnings"]).exits(1);
}

#[test]
fn a_file_from_windows_gives_the_same_prompt_or_a_named_cause() {
    let lev = Lev::new("");
    let clean = "[agent]\n[stages.a]\nsystem_prompt = '''\n<<stage:a>>\nsecond line\n'''\n";
    for manifest in [clean.to_owned(), format!("\u{FEFF}{}", clean.replace('\n', "\r\n"))] {
        lev.set_manifest(manifest);
        lev.run(&[]).exits(0);
    }
    assert_eq!(lev.model.requests()[0].body, lev.model.requests()[1].body);
    lev.set_manifest(format!("\u{FEFF}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>());
    assert_has(lev.exec(&["validate", "../probe"]).exits(1).stderr, "save it as UTF-8");
}

#[test]
fn input_past_a_limit_is_refused() {
    let lev = Lev::new("");
    let stages: String = (0..1001).map(|n| format!("[stages.s{n}]\n")).collect();
    for (text, said) in [
        ("#".repeat(5 << 20), "limit of 4 MiB"),
        (format!("x = {}", "[".repeat(100_000)), "not valid TOML"),
        (stages, "the limit is 1000"),
    ] {
        assert_has(verdict(&lev, &format!("[agent]\n{text}"))["error"].as_str().unwrap(), said);
    }
}

#[test]
fn mangled_blueprints_are_refused_or_accepted_and_never_panic() {
    use leviath::blueprint::{Blueprint, Extensions, lint};
    let lines: Vec<&str> = include_str!("../../blueprints/log-analyzer/agent.leviath").lines().collect();
    let values = [
        "0",
        "-1",
        "9223372036854775807",
        "''",
        "'100%'",
        "[]",
        "{}",
        "true",
        "1e400",
        "['']",
        "'語'",
        "[{}]",
        "'survey'",
    ];
    let mut accepted = 0;
    for seed in 0..1500 {
        let (mut random, mut lines) =
            (fastrand::Rng::with_seed(seed), lines.iter().map(|line| line.to_string()).collect::<Vec<_>>());
        let (at, other) = (random.usize(..lines.len()), random.usize(..lines.len()));
        match lines[at].rsplit_once(" = ").filter(|_| random.bool()) {
            Some((key, rest)) => {
                lines[at] =
                    format!("{key} = {}{}", random.choice(values).unwrap(), if rest.ends_with('}') { " }" } else { "" })
            }
            None => lines.swap(at, other),
        }
        match Blueprint::parse(&lines.join("\n")) {
            Ok(blueprint) => {
                lint::findings(
                    &blueprint,
                    &lint::Surroundings { config: None, extensions: &Extensions::default(), reserved_inputs: &[] },
                );
                accepted += 1;
            }
            Err(invalid) => assert!(invalid.into_error("file").fix.is_some_and(|fix| !fix.is_empty()), "seed {seed}"),
        }
    }
    assert!((100..1400).contains(&accepted), "{accepted}");
}

#[test]
fn the_graph_shows_every_way_out() {
    let lev = Lev::new(
        "[stages.plan]\n[stages.build]\nmax_revisits = 2\ntransitions = { check = {}, done.condition = 'error' }
        [stages.check]\ntransitions = { build.hint = 'Something is still wrong with it', done = {} }\n[stages.done]",
    );
    let drawing = "
       ● plan (entry, autonomous)
╭──────╯   to build
├─────▶● build (autonomous, up to 3 visits)
│   ╭──┤   to check
│ ╭─│──╯   to done on error
│ │ ╰─▶● check (autonomous)
╰─│────┤   to build: Something is still wrong…
  ├────╯   to done
  ╰───▶● done (autonomous, ends the run)
";
    assert_has(lev.exec(&["validate", "../probe", "--graph", "--width", "46"]).exits(0).stdout, drawing);
}

#[test]
fn the_manuals_examples_are_clean() {
    let example = |page: &'static str| page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let lev = Lev::new("");
    lev.set_manifest(example(include_str!("../../docs/blueprints.md")));
    lev.set_config(example(include_str!("../../docs/providers.md")));
    assert_eq!(lev.exec(&["validate", "../probe", "--deny-warnings"]).exits(0).stderr, "");
}
