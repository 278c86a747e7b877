use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(probe_cli::run(std::env::args_os(), None))
}
