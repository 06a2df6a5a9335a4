//! Findings about regions, their seeds and what is routed to them.

use super::Linter;
use crate::blueprint::{RegionDecl, Seed, Stage, TASK, Transform};
use crate::context::CONVERSATION;
use crate::policy::SafeCommands;
use crate::toolset::Tool;
use crate::{mime, text};

impl Linter<'_> {
    pub(super) fn seeds(&mut self) {
        let safe = SafeCommands { defaults: true, ..Default::default() };
        let is_relative = |path: &str| !path.starts_with('/') && !path.contains("..");
        for region in &self.blueprint.regions {
            let name = region.name();
            match &region.seed {
                Some(Seed::Command(line)) => {
                    let verdict = if safe.cover(line, &is_relative) {
                        "is"
                    } else {
                        "must be added to `[safe_commands]`, as it is not"
                    };
                    self.note(
                        "command-seed",
                        format!("`{name}` is seeded by running `{line}`, which {verdict} on the default safe list"),
                    );
                }
                Some(Seed::Tools { calls, .. }) => {
                    let tools: Vec<&str> = calls.iter().map(|call| call.name.as_str()).collect();
                    self.note("tool-seed", format!("`{name}` is seeded by calling {}", tools.join(", ")));
                }
                Some(Seed::Caller(key)) if key != TASK && self.surroundings.reserved_inputs.contains(&key.as_str()) => {
                    self.note(
                        "input-named-like-a-flag",
                        format!("`--{key}` is a flag of lev; give this input as `--seed {key}=VALUE`"),
                    );
                }
                _ => {}
            }
        }
    }

    pub(super) fn mime_types(&mut self) {
        for row in &self.blueprint.mime_types {
            let Some(built_in) = mime::built_in(row.pattern.as_str()) else { continue };
            if row.family.as_ref().is_some_and(|family| family != built_in.family) || row.text == Some(!built_in.text) {
                let message = format!("the row for `{}` changes what a built-in type is", row.pattern);
                self.warn("mime-type-overrides-builtin", message, "leave out `family` and `text`");
            }
        }
    }

    pub(super) fn layout(&mut self, stage: &Stage) {
        let blueprint = self.blueprint;
        let routes_away =
            stage.tool_routing.iter().flat_map(|routing| routing.destinations()).any(|name| name != CONVERSATION);
        let reads_files = stage.grants(Tool::ReadFile) || stage.grants(Tool::ReadFiles);
        if routes_away && reads_files && !stage.grants(Tool::ContextRead) && stage.connectors.is_empty() {
            let message =
                "results go to a region, and a model without `context_read` tends to look for it with `read_file`";
            self.warn("routing-without-region-read", message, "grant `context_read`");
        }
        if stage.edges().iter().any(|edge| edge.transform == Transform::Compact) {
            for region in
                blueprint.layout_of(stage).iter().filter(|r| r.required && r.is_summarizable() && !r.is_fixed())
            {
                let message =
                    format!("a `compact` edge replaces the required region `{}` with a summary", region.name());
                self.warn("compact-summarizes-deliverable", message, "set `summarizable = false` on the region");
            }
        }
        if stage.tool_routing.as_ref().is_some_and(|routing| !routing.keep_results)
            && blueprint.all_regions().all(|region| region.name() != "scratch")
        {
            self.warn(
                "key-has-no-effect",
                "`keep_results = false` has no effect without a `scratch` region",
                "declare one, or remove the key",
            );
        }
        // Layouts often repeat a global region, seed and all, and then the seed does apply.
        let seeded_globally =
            |name: &str| blueprint.regions.iter().any(|region| region.name() == name && region.seed.is_some());
        for region in
            stage.regions.iter().flatten().filter(|region| region.seed.is_some() && !seeded_globally(region.name()))
        {
            let message = format!("the seed of `{}` has no effect: only `[context.regions]` is seeded", region.name());
            self.warn("key-has-no-effect", message, "declare the region and its seed in `[context.regions]` too");
        }
        if let Some(crate::blueprint::OutputCap::Share(_, Some(name))) = &stage.model.max_output
            && !crate::context::IMPLICIT.contains(&name.as_str())
            && blueprint.all_regions().all(|region| region.name() != name)
        {
            let message = format!(
                "`max_output_tokens` is a share of `{name}`, which is no region, so the model's maximum applies"
            );
            self.warn(
                "key-has-no-effect",
                message,
                text::suggest(name, blueprint.layout_of(stage).iter().map(RegionDecl::name)),
            );
        }
    }

    pub(super) fn required_regions(&mut self) {
        let blueprint = self.blueprint;
        let is_input = |name: &str| blueprint.inputs().any(|(_, input)| input.name() == name);
        let required = blueprint.all_regions().filter(|region| region.required).map(RegionDecl::name);
        for name in required.collect::<std::collections::BTreeSet<_>>() {
            if !is_input(name) && !blueprint.stages.iter().any(|stage| stage.can_write_context() && stage.shows(name)) {
                let message = format!("`{name}` is required, and no stage that sees it can write it");
                self.warn(
                    "required-region-unenforceable",
                    message,
                    "grant `context_write` to the stage that should fill it",
                );
            }
        }
    }
}
