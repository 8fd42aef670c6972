#![allow(dead_code)]

use std::fs;
use std::process::Command;

use serde_json::Value;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A folder to run `edic-train` in, from which the repository's data and fixtures have their usual paths.
pub struct Run(pub tempfile::TempDir);

impl Run {
    pub fn empty() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["crates", "data", "models"] {
            std::os::unix::fs::symlink(format!("{ROOT}/{name}"), folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    pub fn rows(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_edic-train"));
        command.current_dir(&self.0).env("EDIC_PUBLIC", format!("{ROOT}/data")).args(arguments.split(' '));
        command
    }

    #[track_caller]
    pub fn expect(&self, success: bool, arguments: &str, expected: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() == success && text.contains(expected), "{arguments}: {text}");
        text
    }
}
