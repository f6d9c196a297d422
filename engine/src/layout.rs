//! Which directories hold a node's shards, and how they are split anew.
//!
//! 1. Flush each old shard, so that its tables and value files hold everything.
//! 2. Give each new shard hard links to the files that overlap it, with narrowed token ranges.
//! 3. Store the new layout. Until then the old shards are the live ones.
//! 4. Remove every directory that the layout does not name.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::{Buf, BufMut};
use ringkv_env::sealed::Format;
use ringkv_env::{Core, Disk};
use ringkv_wire::Timestamp;
use ringkv_wire::limits::SHARDS_MAX;

use crate::codec::Malformed;
use crate::damage::Damage;
use crate::error::{During, unless_missing};
use crate::manifest::{MANIFEST, Manifest, Twins};
use crate::table::Table;
use crate::version::{Run, Version};
use crate::{Engine, Error, Host, Options, ShardHome, files};

pub(crate) const LAYOUT: Twins =
    Twins { name: "layout", format: Format { magic: *b"RKVSHARD", version: 1 } };
const DIR_PREFIX: &str = "shard-";

#[derive(Clone, Copy, Default)]
pub(crate) struct Layout {
    /// Rises with each split.
    generation: u32,
    shards: u16,
}

impl Layout {
    fn encode(self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u32_le(self.generation);
        out.put_u16_le(self.shards);
        out
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let layout = Self { generation: bytes.try_get_u32_le()?, shards: bytes.try_get_u16_le()? };
        let is_sane = (1..=SHARDS_MAX).contains(&layout.shards);
        is_sane.then_some(layout).ok_or(Malformed("its number of shards is out of range"))
    }

    fn homes(self, dir: &Path) -> Vec<ShardHome> {
        let Self { generation, shards } = self;
        let dir = |shard| dir.join(format!("{DIR_PREFIX}{generation}-{shard}"));
        let home = |shard| ShardHome { dir: dir(shard), shard, shards, follows_crash: false };
        (0..shards).map(home).collect()
    }
}

/// Readies `dir` for `shards` shards, of which number `i` holds `Slice::of_shard(i, shards)`.
/// Run it once at each start, before any shard opens. A new count takes no long rewrite, and a
/// crash at any point loses nothing.
///
/// # Panics
/// Unless `shards` is from 1 to [`SHARDS_MAX`].
pub async fn prepare_shards<E: Core + Disk>(
    env: &E,
    dir: &Path,
    shards: u16,
    options: &Options,
) -> Result<Vec<ShardHome>, Error> {
    assert!((1..=SHARDS_MAX).contains(&shards));
    // A process that was killed may have left what is read here unsynced.
    env.sync_dir(dir).await.during("sync", dir)?;
    let mut layout = match LAYOUT.load(env, dir, Layout::decode).await? {
        Some(loaded) if loaded.copies_agree => loaded.contents,
        Some(loaded) => {
            LAYOUT.store(env, dir, &loaded.contents.encode()).await?;
            loaded.contents
        }
        None => {
            for stray in shard_dirs(env, dir).await? {
                if !files::list(env, &stray).await?.is_empty() {
                    return Err(LAYOUT.missing(dir));
                }
            }
            Layout::default()
        }
    };
    remove_strays(env, dir, layout).await?;

    let mut follows_crash = false;
    if layout.shards != shards {
        let mut old = Vec::new();
        for home in layout.homes(dir) {
            let engine = Engine::open(env.clone(), home.clone(), options.clone()).await?;
            follows_crash |= engine.follows_crash();
            engine.flush().await.and(engine.close().await)?;
            let manifest = Manifest::load(env, &home.dir, &Rc::default()).await?.contents;
            assert!(manifest.version.log.iter().all(|segment| segment.end.get().is_none()));
            old.push((home, manifest));
        }
        layout = Layout { generation: layout.generation.wrapping_add(1), shards };
        for home in layout.homes(dir) {
            inherit(env, &home, &old).await?;
        }
        LAYOUT.store(env, dir, &layout.encode()).await?;
        remove_strays(env, dir, layout).await?;
    }
    Ok(layout.homes(dir).into_iter().map(|home| ShardHome { follows_crash, ..home }).collect())
}

/// Deletes all that [`prepare_shards`] and its shards have put in `dir`. After a crash, call it again.
pub async fn erase_shards<E: Core + Disk>(env: &E, dir: &Path) -> Result<(), Error> {
    remove_strays(env, dir, Layout::default()).await?;
    for name in env.list(dir).await.during("list", dir)? {
        let path = dir.join(name);
        env.remove(&path).await.during("remove", &path)?;
    }
    env.sync_dir(dir).await.during("sync", dir)
}

/// Makes a shard out of the parts of `old` that fall in its range.
async fn inherit(
    env: &impl Host,
    home: &ShardHome,
    old: &[(ShardHome, Manifest)],
) -> Result<(), Error> {
    let range = home.tokens();
    let mut version = Version::default();
    version.scrub.ended_micros = env.wall_micros();
    let mut links = BTreeMap::new();
    for (source, manifest) in old.iter().filter(|old| old.0.tokens().overlap(range).is_some()) {
        let from = &manifest.version;
        // Old shards do not overlap, so their n-th largest runs join into one.
        let mut runs: Vec<_> = from.runs.iter().collect();
        runs.sort_by_key(|run| Reverse(run.bytes()));
        let count = version.runs.len().max(runs.len());
        version.runs.resize_with(count, || Run { id: 0, tables: Rc::default() });
        for (run, joined) in runs.into_iter().zip(&mut version.runs) {
            for table in run.tables.iter() {
                if let Some(tokens) = table.tokens.overlap(range) {
                    Rc::make_mut(&mut joined.tables)
                        .push(Table { tokens, ..(**table).clone() }.into());
                    links.insert(table.file.name, &source.dir);
                }
            }
        }
        version.add_values(from.values.values().cloned());
        links.extend(from.values.values().map(|file| (file.name, &source.dir)));
        for damage in &from.damage {
            if let Some(tokens) = damage.tokens.overlap(range) {
                Damage { tokens, ..*damage }.add_to(&mut version.damage);
            }
        }
        version.scrub.ended_micros = version.scrub.ended_micros.min(from.scrub.ended_micros);
    }
    version.settle();
    // Enough to have the collector count this shard's share, and too little to slow its writes.
    version.usage.live_bytes = version.value_bytes;
    version.usage.suspect_bytes = version.value_bytes / 2;

    env.create_dir(&home.dir).await.during("create", &home.dir)?;
    for (name, source) in links {
        let [from, to] = [source, &home.dir].map(|dir| dir.join(name.to_string()));
        // The new shard records a missing file as damage when it opens.
        unless_missing(env.link(&from, &to).await).during("link", &from)?;
    }
    let manifest = Manifest {
        salt: env.random(),
        next_serial: old.iter().map(|old| old.1.next_serial).max().unwrap_or(0),
        highest_logged: Timestamp::default(),
        version: version.into(),
    };
    MANIFEST.store(env, &home.dir, &manifest.encode()).await
}

async fn shard_dirs(env: &impl Host, dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let names = env.list(dir).await.during("list", dir)?;
    Ok(names
        .iter()
        .filter(|name| name.starts_with(DIR_PREFIX))
        .map(|name| dir.join(name))
        .collect())
}

/// Removes the shards of an earlier layout, or of one that was never stored.
async fn remove_strays(env: &impl Host, dir: &Path, layout: Layout) -> Result<(), Error> {
    let homes = layout.homes(dir);
    for stray in shard_dirs(env, dir).await? {
        if homes.iter().all(|home| home.dir != stray) {
            for name in env.list(&stray).await.during("list", &stray)? {
                let path = stray.join(name);
                env.remove(&path).await.during("remove", &path)?;
            }
            env.remove_dir(&stray).await.during("remove", &stray)?;
        }
    }
    Ok(())
}
