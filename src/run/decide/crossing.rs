//! Takes an edge: its transform, then the next stage's layout, instructions and seeds.

use super::Draft;
use crate::blueprint::{Edge, RegionDecl, Seed, TASK, Transform};
use crate::context::{Change, Entry, Region, RegionSpec, Role, STAGE_INSTRUCTIONS, Volatility};
use crate::run::record::*;
use crate::run::{Origin, Seeded};
use crate::toolset::Tool;

impl Draft<'_> {
    pub(super) fn cross(&mut self, edge: &Edge, report: Option<Report>) {
        let regions = self.state.context.regions();
        let affected = || regions.iter().filter(|region| !region.spec.kind.is_fixed()).collect();
        let listed = |names: &[String], carry: &[String]| -> Vec<&Region> {
            regions
                .iter()
                .filter(|region| names.contains(&region.spec.name) && !carry.contains(&region.spec.name))
                .collect()
        };
        let (cleared, compacted) = match &edge.transform {
            Transform::Direct => (Vec::new(), Vec::new()),
            Transform::Clear => (affected(), Vec::new()),
            Transform::Compact => (Vec::new(), affected()),
            Transform::Custom { carry, compact, clear } => {
                (listed(clear, carry), listed(compact, &[&carry[..], clear].concat()))
            }
        };
        // No transform takes the task away.
        let from = |region: &Region| {
            let holds_task =
                self.plan.blueprint.inputs().any(|(key, input)| key == TASK && input.name() == region.name());
            if holds_task { region.first_droppable() } else { 0 }
        };
        // Open items in a summary would no longer hold a gate.
        let worth_it = |region: &&Region| region.len() > from(region) && region.open_items().next().is_none();
        let (exempt, compacted): (Vec<&Region>, Vec<&Region>) =
            compacted.into_iter().filter(worth_it).partition(|region| region.spec.never_summarised);
        let summary = |region: &&Region| Summary {
            region: region.name().to_owned(),
            index: from(region),
            count: region.len() - from(region),
            instructions: edge.compact_prompt.clone(),
        };
        let summaries = compacted.iter().map(summary).collect();
        let exempt: Vec<String> = exempt.iter().map(|region| region.name().to_owned()).collect();
        let clearings =
            cleared.iter().filter_map(|region| region.drop_range(from(region), region.len() - from(region)));
        self.change(clearings.collect::<Vec<_>>());
        for name in exempt.iter().filter(|_| edge.transform != Transform::Compact) {
            self.log(format!(
                "region `{name}` has `summarizable = false`, so the edge to `{}` leaves it as it is",
                edge.target
            ));
        }
        let to = self.plan.blueprint.stage_index(&edge.target).expect("a checked blueprint has every edge's target");
        self.go_on_crossing(Crossing { to, summaries, report });
    }

    pub(super) fn go_on_crossing(&mut self, crossing: Crossing) {
        if !crossing.summaries.is_empty() {
            return self.wait_for(Phase::Crossing(crossing));
        }
        self.move_in(crossing.to);
        crossing.report.iter().for_each(|report| self.file_report(report));
        self.report_progress();
        self.recall_last_round();
        let refreshes = |region: &&RegionDecl| matches!(region.seed, Some(Seed::Tools { each_stage: true, .. }));
        self.seed(
            self.plan.blueprint.regions.iter().filter(refreshes).map(|region| region.name().to_owned()).collect(),
        );
    }

    pub(super) fn move_in(&mut self, index: usize) {
        let (stage, planned) = (&self.plan.blueprint.stages[index], &self.plan.stages[index]);
        self.define(&planned.layout);
        let regions = self.state.context.regions();
        if regions.iter().any(|region| region.hidden == stage.shows(region.name())) {
            let hidden = regions.iter().map(Region::name).filter(|name| !stage.shows(name));
            self.change([Change::Hide(hidden.map(str::to_owned).collect())]);
        }
        stage.reset.iter().for_each(|name| self.edit(name, Region::clear));
        self.edit(STAGE_INSTRUCTIONS, |region| match planned.instructions.as_str() {
            "" => region.clear().into_iter().collect(),
            instructions => region.rewrite_cut(instructions),
        });
        self.record(Record::Entered { stage: index });
    }

    pub(super) fn define(&mut self, layout: &[RegionSpec]) {
        for spec in layout {
            if self.region(&spec.name).is_some_and(|region| region.spec == *spec) {
                continue;
            }
            self.change([Change::Define(Box::new(spec.clone()))]);
            let held = self.region(&spec.name).map_or(0, Region::tokens);
            if held > spec.budget && spec.name != STAGE_INSTRUCTIONS {
                self.edit(&spec.name, Region::trim);
                self.log(format!(
                    "region `{}` held {held} tokens and now takes {}, so its oldest content was dropped",
                    spec.name, spec.budget
                ));
            }
        }
    }

    /// Puts a report into its own region if the stage can see one, or else into the conversation.
    pub(super) fn file_report(&mut self, report: &Report) {
        match self.region(&report.region).filter(|region| !region.hidden) {
            Some(region) => self.change(region.push_out(&Entry::text(&report.text))),
            None => self.tell(&report.text),
        }
    }

    /// Tells a stage that is entered again whether its earlier visits got anywhere.
    fn report_progress(&mut self) {
        let grows = |region: &Region| region.spec.volatility == Volatility::Grows && !region.spec.is_dialogue();
        let gains: Vec<String> = self.state.stages[self.state.visit.stage].gains.iter().map(usize::to_string).collect();
        if !gains.is_empty() && self.state.context.visible().any(grows) {
            let name = &self.stage().name;
            let text = format!(
                "You have been in stage `{name}` before. Tokens that its latest visits added to your notes: {}.",
                gains.join(", then ")
            );
            self.file_report(&Report { region: "progress_report".into(), text });
        }
    }

    fn seed(&mut self, regions: Vec<String>) {
        if regions.is_empty() { self.open_stage() } else { self.wait_for(Phase::Seeding(regions)) }
    }

    /// A seed that can change something may already have run, so it is not run again for this stage.
    pub(super) fn resume_seeding(&mut self, mut regions: Vec<String>) {
        let only_reads = |region: &RegionDecl| match &region.seed {
            Some(Seed::Tools { calls, .. }) => {
                calls.iter().all(|call| Tool::named(&call.name).is_some_and(Tool::only_reads))
            }
            _ => false,
        };
        regions.retain(|name| {
            self.plan.blueprint.regions.iter().any(|region| region.name() == name && only_reads(region))
        });
        self.seed(regions);
    }

    pub(super) fn seeded(&mut self, seeds: Vec<Seeded>) {
        for Seeded { region: name, text: content, origin } in seeds {
            if let Origin::Parent { summarise } = origin {
                self.inherit(&name, &content, summarise);
                continue;
            }
            if let Some(budget) = self
                .region(&name)
                .map(|region| region.spec.budget)
                .filter(|budget| crate::text::tokens(&content) > *budget)
            {
                self.log(format!(
                    "the seed of region `{name}` was cut from {} tokens to {budget}",
                    crate::text::tokens(&content)
                ));
            }
            let is_input = self.plan.blueprint.inputs().any(|(_, input)| input.name() == name);
            self.edit(&name, |region| match is_input {
                true => region.rewrite(Entry::new(Role::Input, &content)).unwrap_or_default(),
                false => region.rewrite_cut(&content),
            });
        }
        self.open_stage();
    }

    fn inherit(&mut self, name: &str, content: &str, summarise: bool) {
        let Some(region) = self.region(name) else {
            return self.log(format!("what the parent hands on to region `{name}` is lost: there is no such region"));
        };
        // What is to be summarised may be over the budget until then.
        let (room, tokens) =
            (if summarise { usize::MAX } else { region.room(self.state.seen) }, crate::text::tokens(content));
        self.change(region.force(Entry::text(&crate::text::cut(content, room)), self.state.seen));
        if summarise {
            self.note(Note::WantsSummary(name.to_owned()));
        } else if tokens > room {
            self.log(format!("what the parent hands on to region `{name}` was cut from {tokens} tokens to {room}"));
        }
    }
}
