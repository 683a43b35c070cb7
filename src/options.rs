//! The settings on the command line, and the reading of those that it points to.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use sortie_config::{SECRET_VARIABLE, Secret, Settings, Sources};

/// `--config`, `--set`, and a flag for each row of the settings' tables.
pub struct Options {
    file: Option<PathBuf>,
    /// `NAME=VALUE`, in the order given, whether as flags or with `--set`.
    arguments: Vec<String>,
}

impl Options {
    /// The settings, and a line for the log about each thing that was ignored.
    #[allow(clippy::disallowed_methods, reason = "these files are not on the node's disk")]
    pub fn settings(&self) -> Result<(Settings, Vec<String>)> {
        let file = self.file.as_ref().map(|path| {
            let text = std::fs::read_to_string(path);
            let text =
                text.with_context(|| format!("cannot read the settings file {} as UTF-8 text", path.display()))?;
            anyhow::Ok((path.display().to_string(), text))
        });
        let arguments = self.arguments.iter().map(|argument| {
            let (name, value) = argument.split_once('=').ok_or_else(|| anyhow!("--set {argument} needs =VALUE"))?;
            Ok((name.to_owned(), value.to_owned()))
        });
        let variables =
            std::env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let sources = Sources {
            file: file.transpose()?,
            variables: variables.collect(),
            arguments: arguments.collect::<Result<_>>()?,
        };
        let (mut settings, notes) = sources.settings()?;

        if let Some(path) = &settings.cluster_secret_file {
            let secret = std::fs::read(path);
            let secret = secret.with_context(|| format!("cannot read cluster.secret.file {}", path.display()))?;
            settings.cluster_secret = Some(Secret::new(secret));
        }
        ensure!(
            settings.cluster_secret.as_ref().is_none_or(|secret| !secret.bytes().is_empty()),
            "the cluster's secret is empty; put a long random text in cluster.secret.file or {SECRET_VARIABLE}"
        );
        Ok((settings, notes))
    }
}

impl Args for Options {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config").long("config").env("SORTIE_CONFIG").value_name("PATH");
        let set = Arg::new("set").long("set").value_name("NAME=VALUE").action(ArgAction::Append);
        command
            .arg(config.value_parser(value_parser!(PathBuf)).help("A TOML file of settings"))
            .arg(set.help("Any setting, by our name or by Kafka's"))
            .args(sortie_config::flags().map(|flag| {
                let default =
                    if flag.default.is_empty() { String::new() } else { format!(" [default: {}]", flag.default) };
                let arg = Arg::new(flag.name).long(flag.long).action(ArgAction::Append).allow_negative_numbers(true);
                let arg = arg
                    .help(format!("{}{default}", flag.help))
                    .long_help(format!("{}\n{}{default}", flag.help, format_args!("[env: {}]", flag.variable)))
                    .help_heading(if flag.basic { "Node" } else { "Further settings" })
                    .hide_short_help(!flag.basic);
                match flag.placeholder {
                    Some(placeholder) => arg.value_name(placeholder),
                    None => arg.value_name("true|false").num_args(0..=1).default_missing_value("true"),
                }
            }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given =
            |id| matches.indices_of(id).into_iter().flatten().zip(matches.get_many::<String>(id).into_iter().flatten());
        let mut arguments = Vec::from_iter(given("set").map(|(place, pair)| (place, pair.clone())));
        for flag in sortie_config::flags() {
            arguments.extend(given(flag.name).map(|(place, value)| (place, format!("{}={value}", flag.name))));
        }
        arguments.sort();
        let arguments = arguments.into_iter().map(|(_, pair)| pair).collect();
        Ok(Self { file: matches.get_one("config").cloned(), arguments })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
