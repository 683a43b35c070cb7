//! A child process that never outlives its test.

use std::fs::File;
use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_for;

/// The binary under test, which `SORTIE_BINARY` may name, out of reach of the developer's own `SORTIE_*` variables.
pub fn sortie() -> Command {
    let mut command = Command::new(std::env::var_os("SORTIE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_sortie").into()));
    command.env_clear().env("RUST_BACKTRACE", "1");
    command
}

/// Killed and reaped when dropped. If the test is failing, the end of its log is shown then.
pub struct Process {
    child: Child,
    name: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let append = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let name = format!("{command:?}");
        let child = command.stdin(Stdio::piped()).stdout(append(&stdout)).stderr(append(&stderr)).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot run {name}: {error}")), name, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Gives the process all of its input.
    pub fn feed(&mut self, input: &str) {
        self.child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    }

    /// Gives the process a line, and returns the next that it prints.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        let before = self.stdout().len();
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        wait_for(&format!("an answer to {line:?}"), || {
            assert!(self.is_running(), "{} has ended by itself", self.name);
            self.stdout()[before..].lines().next().map(String::from)
        })
    }

    /// The whole lines printed so far.
    pub fn stdout(&self) -> String {
        let mut text = std::fs::read_to_string(&self.stdout).unwrap();
        text.truncate(text.rfind('\n').map_or(0, |end| end + 1));
        text
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has ended by itself", self.name);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("the end of {}", self.name), || self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// Sends `signal`, and expects a clean exit.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) {
        self.signal(signal);
        let status = self.wait();
        assert!(status.success(), "{} ended with {status}", self.name);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let status = self.child.try_wait();
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.stderr();
            let lines = Vec::from_iter(log.lines());
            eprintln!("--- {} ({status:?})\n{}", self.name, lines[lines.len().saturating_sub(60)..].join("\n"));
        }
    }
}
