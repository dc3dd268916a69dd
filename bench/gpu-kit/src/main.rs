//! `gpu-kit FOLDER` writes the kit's random graphs there.

use std::path::PathBuf;
use std::{env, fs, io};

/// Of each kind. The kit runs as many as it has time for.
const SEEDS: u64 = 100;

fn main() -> io::Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).expect("usage: gpu-kit FOLDER"));
    fs::create_dir_all(&folder)?;
    for seed in 0..SEEDS {
        let tame = opweld_random_graphs::tame(seed);
        fs::write(folder.join(format!("{seed:03}_tame.ow")), tame.to_string())?;
        let wild = opweld_random_graphs::wild(seed);
        fs::write(folder.join(format!("{seed:03}_wild.ow")), wild.to_string())?;
    }
    Ok(())
}
