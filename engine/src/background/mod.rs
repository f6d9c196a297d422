//! The tasks that a shard runs, each asleep until it has work.
//!
//! They change the tree only through `Shard::edit`, with files that are already synced. A task that
//! fails leaves the tree as it was and tries again later.

mod chore;
mod collect;
mod compact;
mod flush;
mod ordering;
mod pressure;
mod purge;
mod release;
mod repack;
mod scrub;
mod space;

use std::rc::Rc;

use ringkv_env::Class;

pub(crate) use self::chore::Chores;
pub(crate) use self::ordering::Ordering;
pub(crate) use self::purge::Purging;
pub(crate) use self::release::Releasing;
use crate::Host;
use crate::shard::Shard;

pub(crate) fn start<E: Host>(shard: &Rc<Shard<E>>) {
    // Commits wait for these three.
    spawn(shard, Class::Foreground, async |shard| shard.write_log().await);
    spawn(shard, Class::Foreground, async |shard| {
        let store = async |ticket| shard.store_manifest().await.map(|()| ticket);
        shard.serve(&shard.chores.manifest, |is_asked| is_asked, store).await;
    });
    spawn(shard, Class::Foreground, async |shard| {
        let prepare = async |ticket| shard.prepare_spare().await.map(|()| ticket);
        shard
            .serve(&shard.chores.spare, |is_asked| is_asked || shard.log.lacks_spare(), prepare)
            .await;
    });

    spawn(shard, Class::Background, async |shard| shard.keep_flushing().await);
    spawn(shard, Class::Background, async |shard| shard.keep_compacting().await);
    spawn(shard, Class::Background, async |shard| shard.keep_collecting().await);
    spawn(shard, Class::Background, async |shard| shard.keep_scrubbing().await);
    spawn(shard, Class::Background, async |shard| shard.keep_emptying_trash().await);
    spawn(shard, Class::Background, async |shard| drop(shard.keep_ordering().await));
    spawn(shard, Class::Background, async |shard| drop(shard.keep_settling().await));
    spawn(shard, Class::Background, async |shard| drop(shard.keep_repacking().await));
}

fn spawn<E: Host>(shard: &Rc<Shard<E>>, class: Class, task: impl AsyncFnOnce(&Shard<E>) + 'static) {
    let owned = shard.clone();
    shard.tasks.spawn(&shard.env, class, async move { task(&owned).await });
}
