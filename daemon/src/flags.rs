//! Lets clap read command lines that were written for Go programs.

use std::{ffi::OsString, net::SocketAddr};

use clap::{Arg, ArgAction, Command, Parser, error::ErrorKind};

use crate::{log, process};

/// Logging flags of klog and glog that are accepted and have no effect.
const IGNORED_SWITCHES: [&str; 6] =
    ["add_dir_header", "alsologtostderr", "logtostderr", "one_output", "skip_headers", "skip_log_headers"];
const IGNORED_VALUES: [&str; 7] = [
    "vmodule",
    "log_backtrace_at",
    "log_dir",
    "log_file",
    "log_file_max_size",
    "log_link",
    "stderrthreshold",
];

/// The flags that every program has.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Monitoring", about = None, long_about = None)]
pub struct Common {
    /// Serve /healthz, /readyz and /metrics on this address, such as :8080
    #[arg(long, value_name = "ADDR", value_parser = address, global = true)]
    pub listen: Option<SocketAddr>,
    /// How log lines are written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true, global = true)]
    pub log_format: log::Format,
    /// Verbosity; 3 and above add debug lines
    #[arg(
        long = "v",
        value_name = "LEVEL",
        default_value_t = 0,
        allow_negative_numbers = true,
        global = true
    )]
    pub verbosity: i32,
}

/// Parses the process's arguments, or exits with a message.
pub fn parse<T: Parser>() -> T {
    try_parse(std::env::args_os()).unwrap_or_else(|error| {
        if error.use_stderr() {
            process::record_fatal(&error.to_string());
        }
        error.exit()
    })
}

/// Parses the process's arguments after those of the service in its container, so that its own win. It returns
/// nothing if there is no such service, or if the two cannot be combined.
pub fn parse_after_service_flags<T: Parser>() -> Option<T> {
    try_parse(process::service_args()?.into_iter().chain(std::env::args_os().skip(1))).ok()
}

pub fn try_parse<T: Parser>(args: impl IntoIterator<Item = OsString>) -> Result<T, clap::Error> {
    let ignored = |name| Arg::new(name).long(name).hide(true).global(true);
    let mut command = T::command()
        .args(IGNORED_SWITCHES.map(|name| switch(ignored(name))))
        .args(IGNORED_VALUES.map(ignored))
        .args_override_self(true);
    let args = with_two_dashes(&command, args);
    // As in Go, a repeated flag replaces the earlier one. But whoever names two files expects both to be read.
    let is_from = |arg: &&OsString| *arg == "--from" || arg.as_encoded_bytes().starts_with(b"--from=");
    if args.iter().filter(is_from).count() > 1 {
        let message = "--from is given twice, and takes one node's file; run the command once for each";
        return Err(command.error(ErrorKind::ArgumentConflict, message));
    }
    T::from_arg_matches(&command.try_get_matches_from(args)?)
}

/// Makes a switch a Go boolean: `-flag` or `-flag=false`, but never `-flag false`.
pub fn go_switches(arg: Arg) -> Arg {
    if matches!(arg.get_action(), ArgAction::SetTrue) { switch(arg) } else { arg }
}

fn switch(arg: Arg) -> Arg {
    arg.action(ArgAction::Set)
        .value_parser(clap::builder::BoolishValueParser::new())
        .value_name("BOOL")
        .hide_possible_values(true)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .default_value("false")
}

/// Parses a number as Go's flags read it, where `0x10` is 16 and `010` is 8.
pub fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let lower = text.to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)].into_iter().find_map(|(prefix, radix)| {
        lower.strip_prefix(prefix).filter(|digits| !digits.is_empty()).map(|digits| (digits, radix))
    });
    let (digits, radix) = prefixed.unwrap_or((&lower, 10));
    let value =
        u64::from_str_radix(digits, radix).map_err(|_| "expected a whole number that is not negative")?;
    T::try_from(value).map_err(|_| "the number is too large".into())
}

/// Parses an address to listen on. As in Go, `:8080` means every interface.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let full =
        if text.starts_with(':') { format!("[::]{text}") } else { text.replace("localhost", "127.0.0.1") };
    full.parse()
        .map_err(|_| "expected an address and port, such as :8080, 127.0.0.1:8080 or [::]:8080".into())
}

fn with_two_dashes(command: &Command, args: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let flags = command.get_arguments().chain(command.get_subcommands().flat_map(Command::get_arguments));
    let with_value = flags.filter(|flag| flag.get_action().takes_values() && !flag.is_require_equals_set());
    let with_value: Vec<_> = with_value.filter_map(Arg::get_long).collect();

    let mut is_value = true;
    let rewrite = |arg: OsString| {
        let flag = arg.to_str().filter(|text| !is_value && text.starts_with('-'));
        let name =
            flag.map(|flag| flag.trim_start_matches('-')).filter(|name| !["", "h", "V"].contains(name));
        is_value = name.is_some_and(|name| with_value.contains(&name));
        name.map(|name| format!("--{name}").into()).unwrap_or_else(|| arg.clone())
    };
    args.into_iter().map(rewrite).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_go_reads_them() {
        assert_eq!(
            ["0", "10", "010", "0x10", "0X1f"].map(|text| number::<u8>(text).unwrap()),
            [0, 10, 8, 16, 31]
        );
        for text in ["", "-1", "08", "0x", "1.5", "256"] {
            assert!(number::<u8>(text).is_err(), "{text}");
        }
    }
}
