//! Looking at replicas one by one, which repairs nothing, and running jobs on every node.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_client::core::{Output, Request};
use ringkv_client::{
    Cluster, Entry, Error, GetOptions, NodeId, NodeReport, Order, PageOptions, Rows, Status,
};

use crate::{Client, Testbed};

const LOOK_EVERY: Duration = Duration::from_millis(500);
const JOB_TIMEOUT: Duration = Duration::from_secs(120);

impl Client {
    pub async fn replicas(&self, table: &str, key: &[u8]) -> Result<Vec<NodeId>, Error> {
        match self.call(Request::Locate { key, table }).await? {
            Output::Replicas(members) => Ok(members.iter().map(|member| member.id).collect()),
            other => panic!("a locate gave {other:?}"),
        }
    }

    /// What every replica holds of the row, if they all hold the same.
    pub async fn agreed(
        &self,
        table: &str,
        key: &[u8],
        sort: &[u8],
    ) -> Result<Option<Entry>, String> {
        let mut copies = Vec::new();
        for replica in self.replicas(table, key).await.map_err(|error| error.to_string())? {
            let options = GetOptions { table, sort, replica: Some(replica), ..Default::default() };
            copies.push(match self.call(Request::Get { key, options }).await {
                Ok(Output::Found(entry)) => Some(entry),
                Ok(_) => None,
                Err(error) => return Err(error.to_string()),
            });
        }
        if copies.iter().all(|copy| *copy == copies[0]) {
            return Ok(copies.swap_remove(0));
        }
        let stamps = Vec::from_iter(copies.iter().map(|it| it.as_ref().map(|it| it.timestamp)));
        Err(format!("the replicas of {} hold {stamps:?}", key.escape_ascii()))
    }

    /// Every page, one after another.
    pub async fn list(
        &self,
        timeout: Duration,
        rows: Rows<'_>,
        options: PageOptions<'_>,
    ) -> Result<Vec<Entry>, Error> {
        let (mut entries, mut cursor) = (Vec::new(), None);
        loop {
            let options = PageOptions { cursor: cursor.as_ref(), ..options };
            let Output::Page(page) =
                self.call_within(timeout, Request::Page { rows, options }).await?
            else {
                panic!("a scan gives a page")
            };
            assert!(page.entries.len() <= options.limit as usize);
            entries.extend(page.entries);
            cursor = page.cursor;
            if cursor.is_none() {
                return Ok(entries);
            }
        }
    }

    pub async fn cluster(&self) -> Result<Arc<Cluster>, Error> {
        self.call(Request::Describe).await.map(|output| match output {
            Output::Cluster(cluster) => cluster,
            other => panic!("a describe gave {other:?}"),
        })
    }

    pub async fn order(&self, order: Order) -> Result<(), Error> {
        self.call(Request::Order(&order)).await.map(drop)
    }

    /// The cluster, if every member answers and none has a move or a release left.
    pub async fn settled(&self) -> Result<Cluster, String> {
        let Status { cluster, nodes, .. } =
            self.status().await.map_err(|error| error.to_string())?;
        let is_idle = |it: &NodeReport| it.epoch == cluster.epoch && !it.is_releasing;
        if cluster.moves().next().is_none()
            && nodes.iter().all(|node| node.report.as_ref().is_some_and(is_idle))
        {
            return Ok(cluster);
        }
        let reports = nodes.iter().map(|node| {
            (
                node.address,
                node.report
                    .as_ref()
                    .map(|it| (it.epoch, it.is_releasing, &it.moving, &it.warnings)),
            )
        });
        Err(format!(
            "{:?}, then {:?}: {:?}",
            cluster.moving,
            cluster.queued,
            Vec::from_iter(reports)
        ))
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.call(Request::Status).await.map(|output| match output {
            Output::Status(status) => *status,
            other => panic!("a status gave {other:?}"),
        })
    }

    /// Over the nodes that answer.
    pub async fn total(&self, figure: impl Fn(&NodeReport) -> u64) -> u64 {
        let nodes = self.status().await.into_iter().flat_map(|status| status.nodes);
        nodes.filter_map(|node| node.report).map(|report| figure(&report)).sum()
    }
}

impl Testbed<'_> {
    /// Gives the outputs of the nodes that did it.
    pub async fn on_every_node(
        &self,
        client: &Client,
        job: fn(NodeId) -> Request<'static>,
    ) -> Vec<Output> {
        let nodes = self.nodes();
        let jobs = nodes.iter().map(|node| client.call_within(JOB_TIMEOUT, job(node.id())));
        join_all(jobs).await.into_iter().flatten().collect()
    }

    /// Repeats `attempt` until it succeeds, or gives its last error after `patience`.
    pub async fn eventually<T, E>(
        &self,
        patience: Duration,
        mut attempt: impl AsyncFnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let deadline = self.world.now() + patience;
        loop {
            match attempt().await {
                Err(_) if self.world.now() < deadline => self.world.sleep(LOOK_EVERY).await,
                result => return result,
            }
        }
    }
}
