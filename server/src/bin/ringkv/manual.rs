//! Shell completions and man pages, made from the parser so that they cannot drift from it.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap_complete::Shell;

pub(crate) fn print_completions(mut program: clap::Command, shell: Shell) -> Result<()> {
    // The generator panics if it cannot write, as into a closed pipe.
    let mut script = Vec::new();
    let name = program.get_name().to_owned();
    clap_complete::generate(shell, &mut program, name, &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub(crate) fn write_pages(program: clap::Command, dir: &Path) -> Result<()> {
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(program, dir))
        .with_context(|| format!("cannot write man pages to {}", dir.display()))
}
