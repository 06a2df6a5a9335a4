//! The shape that a run's answer must have, and the check of an answer against it.

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use crate::document::{Node, Parsed, Read};
use crate::{mime, text};

#[derive(Clone, Debug, Default)]
pub struct OutputSpec {
    pub format: Option<String>,
    pub instructions: Option<String>,
    pub example: Option<String>,
    pub schema: Option<Schema>,
    pub validator: Option<String>,
    pub artifacts: Option<Vec<ArtifactSpec>>,
}

#[derive(Clone, Debug)]
pub struct ArtifactSpec {
    pub name: String,
    pub mime_type: mime::Pattern,
    pub required: bool,
    pub description: Option<String>,
}

impl OutputSpec {
    /// Each field of this spec, or else that of `wider`.
    pub fn or(self, wider: Self) -> Self {
        Self {
            format: self.format.or(wider.format),
            instructions: self.instructions.or(wider.instructions),
            example: self.example.or(wider.example),
            schema: self.schema.or(wider.schema),
            validator: self.validator.or(wider.validator),
            artifacts: self.artifacts.or(wider.artifacts),
        }
    }

    /// Whether this request asks for another format than `declared` has, so that its checks no longer apply.
    pub fn replaces(&self, declared: &Self) -> bool {
        self.format
            .as_ref()
            .zip(declared.format.as_ref())
            .is_some_and(|(ours, theirs)| !ours.eq_ignore_ascii_case(theirs))
    }

    /// What the model is told about the answer's shape; empty if anything goes.
    pub fn describe(&self) -> String {
        let artifacts = self.artifacts.iter().flatten().map(|artifact| {
            let need = if artifact.required { "Required" } else { "Optional" };
            let description = artifact.description.as_deref().unwrap_or_default();
            format!("{need} artifact `{}` ({}). {description}", artifact.name, artifact.mime_type)
        });
        let lines = [
            self.format.as_ref().map(|format| format!("Format: {format}.")),
            self.instructions.clone(),
            self.schema
                .as_ref()
                .map(|schema| format!("The content must be JSON that fits this schema: {}", schema.source)),
            self.example.as_ref().map(|example| format!("Example:\n{example}")),
        ];
        lines.into_iter().flatten().chain(artifacts).collect::<Vec<_>>().join("\n")
    }

    /// The error is worded for the model.
    pub fn check(&self, content: &str) -> Result<(), String> {
        if let Some(format) = &self.format {
            well_formed(&format.to_lowercase(), content)
                .map_err(|why| format!("the content is not valid {format}: {why}"))?;
        }
        self.schema.as_ref().map_or(Ok(()), |schema| schema.check(content))
    }
}

fn well_formed(format: &str, content: &str) -> Result<(), String> {
    fn verdict<T>(parsed: Result<T, impl fmt::Display>) -> Result<(), String> {
        parsed.map(drop).map_err(|error| error.to_string())
    }
    match format {
        "json" => verdict(serde_json::from_str::<Value>(content)),
        "toml" => verdict(toml::de::DeTable::parse(content)),
        "csv" => verdict(csv::Reader::from_reader(content.as_bytes()).records().try_for_each(|row| row.map(drop))),
        "xml" => {
            let options = roxmltree::ParsingOptions { allow_dtd: true, nodes_limit: 1 << 20, ..Default::default() };
            verdict(roxmltree::Document::parse_with_options(content, options))
        }
        // Event by event, so that aliases are never expanded.
        "yaml" | "yml" => {
            let mut parser = yaml_rust2::parser::Parser::new_from_str(content);
            let mut events = std::iter::repeat_with(|| parser.next_token());
            events.find(|event| matches!(event, Err(_) | Ok((yaml_rust2::Event::StreamEnd, _)))).map_or(Ok(()), verdict)
        }
        _ => Ok(()),
    }
}

/// A JSON Schema that compiles.
#[derive(Clone)]
pub struct Schema {
    pub source: Value,
    compiled: Arc<(boon::Schemas, boon::SchemaIndex)>,
}

impl Schema {
    pub fn compile(source: Value) -> Result<Self, String> {
        const LOCATION: &str = "urn:lev:schema";
        let mut compiler = boon::Compiler::new();
        // With no schemes registered, a `$ref` cannot read a file or reach the network.
        compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
        let mut schemas = boon::Schemas::new();
        let explain =
            |error: boon::CompileError| text::one_line(&format!("{error:#}").replace(LOCATION, "schema"), 600);
        compiler.add_resource(LOCATION, source.clone()).map_err(explain)?;
        let index = compiler.compile(LOCATION, &mut schemas).map_err(explain)?;
        Ok(Self { source, compiled: Arc::new((schemas, index)) })
    }

    fn check(&self, content: &str) -> Result<(), String> {
        let value = serde_json::from_str(content)
            .map_err(|error| format!("the content must be JSON and nothing else: {error}"))?;
        let (schemas, index) = &*self.compiled;
        schemas.validate(&value, *index).map_err(|error| {
            let causes: Vec<String> = error.causes.iter().take(5).map(|cause| format!("{cause:#}")).collect();
            format!("the content does not fit the schema: {}", text::one_line(&causes.join("; "), 1200))
        })
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

impl Read for Schema {
    fn read(node: &Node) -> Parsed<Self> {
        node.table()?;
        Self::compile(node.read()?)
            .map_err(|why| node.problem(format!("not a JSON Schema: {why}"), "correct the schema"))
    }
}

impl Read for OutputSpec {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        table.find("on_validator_error").map(|node| node.word(&[("reject", ()), ("accept", ())])).transpose()?;
        table.check::<bool>("overwrite_artifacts")?;
        table.report_rest(Self {
            format: table.get("format")?,
            instructions: table.get("instructions")?,
            example: table.get("example")?,
            schema: table.get("schema")?,
            validator: table.get("validator")?,
            artifacts: table.get("artifacts")?,
        })
    }
}

impl Read for ArtifactSpec {
    fn read(node: &Node) -> Parsed<Self> {
        let table = node.table()?;
        table.report_rest(Self {
            name: table.need("name")?,
            mime_type: table.need("type")?,
            required: table.or_default("required")?,
            description: table.get("description")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_formats_must_be_well_formed() {
        #[track_caller]
        fn check(format: &str, good: &str, bad: &str) {
            let spec = OutputSpec { format: Some(format.into()), ..Default::default() };
            assert_eq!(spec.check(good), Ok(()));
            assert!(spec.check(bad).unwrap_err().contains("is not valid"));
        }
        check("JSON", "[1]", "```json\n[1]\n```");
        check("toml", "a = 1", "a = ");
        check("csv", "a,b\n1,2\n", "a,b\n1,2,3\n");
        check("xml", "<a><b/></a>", "<a><b></a>");
        check("yml", "a: [1]", "a: [1");
    }

    #[test]
    fn deep_nesting_is_an_answer_like_any_other() {
        for (format, unit) in [("json", "["), ("toml", "a={"), ("xml", "<a>"), ("yaml", "["), ("yaml", "- ")] {
            let spec = OutputSpec { format: Some(format.into()), ..Default::default() };
            assert_eq!(spec.check(&unit.repeat(80_000)).is_ok(), unit == "- ", "{format}");
        }
    }

    #[test]
    fn a_schema_cannot_reach_outside_itself() {
        assert!(Schema::compile(serde_json::json!({ "$ref": "file:///dev/zero" })).is_err());
        let local = serde_json::json!({ "$ref": "#/$defs/n", "$defs": { "n": { "type": "integer" } } });
        let schema = Schema::compile(local).unwrap();
        assert_eq!(schema.check("1"), Ok(()));
        assert!(schema.check("\"one\"").unwrap_err().contains("integer"));
    }
}
