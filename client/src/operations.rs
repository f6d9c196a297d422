//! The operations of both clients, written once.

/// Expands to a client's public methods: `async` ones if given `async await`. The client supplies
/// `with_options`, `call`, `call_all` and a field `timeout`.
macro_rules! operations {
    ($($async:tt $await:tt)?) => {
        /// As [`new`](Self::new), and then makes sure that the cluster answers.
        pub $($async)? fn connect(addresses: &str) -> Result<Self, $crate::Error> {
            let client = Self::new(addresses)$(.$await)??;
            client.cluster()$(.$await)??;
            Ok(client)
        }

        /// A client of the cluster that has a node at any of `HOST:PORT[,HOST:PORT...]`. It resolves
        /// the names now, and connects on first use. Its datacenter is that of the first of those
        /// addresses that is a member's, or else of the node that answers.
        /// Its [credentials](crate::Credentials::load) come from the environment.
        pub $($async)? fn new(addresses: &str) -> Result<Self, $crate::Error> {
            let credentials = $crate::Credentials::load(None, None)?;
            Self::with_options(addresses, $crate::ConnectOptions { credentials, datacenter: None })$(.$await)?
        }

        /// A handle to the same connections whose operations end within `timeout`. Otherwise they
        /// have 5 seconds, and flush, compact and repair as long as they need.
        #[must_use]
        pub fn with_timeout(&self, timeout: std::time::Duration) -> Self {
            Self { timeout: Some(timeout), ..self.clone() }
        }

        /// Reads a plain key from the default table.
        pub $($async)? fn get(
            &self,
            key: impl AsRef<[u8]>,
        ) -> Result<Option<$crate::Entry>, $crate::Error> {
            self.get_with(key, Default::default())$(.$await)?
        }

        /// Reads a row. `None` means that it is absent, never that it could not be read.
        pub $($async)? fn get_with(
            &self,
            key: impl AsRef<[u8]>,
            options: $crate::GetOptions<'_>,
        ) -> Result<Option<$crate::Entry>, $crate::Error> {
            Ok(self.run(Request::Get { key: key.as_ref(), options })$(.$await)??.into_entry())
        }

        /// Stores a plain key in the default table.
        pub $($async)? fn put(
            &self,
            key: impl AsRef<[u8]>,
            value: impl AsRef<[u8]>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            self.put_with(key, value, Default::default())$(.$await)?
        }

        /// Stores a row.
        pub $($async)? fn put_with(
            &self,
            key: impl AsRef<[u8]>,
            value: impl AsRef<[u8]>,
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let request = Request::Put { key: key.as_ref(), value: value.as_ref(), options };
            Ok($crate::operations::output!(Written, self.run(request)$(.$await)??))
        }

        /// Deletes a plain key from the default table.
        pub $($async)? fn delete(
            &self,
            key: impl AsRef<[u8]>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            self.delete_with(key, Default::default())$(.$await)?
        }

        /// Deletes a row, whether or not it exists.
        pub $($async)? fn delete_with(
            &self,
            key: impl AsRef<[u8]>,
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let request = Request::Delete { key: key.as_ref(), options };
            Ok($crate::operations::output!(Written, self.run(request)$(.$await)??))
        }

        /// Reads the same sort key under many keys at once.
        pub $($async)? fn get_many(
            &self,
            keys: &[impl AsRef<[u8]>],
            options: $crate::GetOptions<'_>,
        ) -> Result<Vec<Option<$crate::Entry>>, $crate::Error> {
            let get = |key| Request::Get { key: AsRef::as_ref(key), options };
            let requests: Vec<_> = keys.iter().map(get).collect();
            let results = self.run_all(&requests)$(.$await)?;
            results.into_iter().map(|result| result.map(Output::into_entry)).collect()
        }

        /// Writes rows of one partition under one timestamp. If it is done, all of them are.
        pub $($async)? fn batch(
            &self,
            key: impl AsRef<[u8]>,
            rows: &[$crate::BatchRow<'_>],
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let request = Request::Batch { key: key.as_ref(), rows, options };
            Ok($crate::operations::output!(Written, self.run(request)$(.$await)??))
        }

        /// Reads a range of one partition, up to the limit or about 16 MiB.
        pub $($async)? fn scan(
            &self,
            key: impl AsRef<[u8]>,
            range: $crate::Range<'_>,
            options: $crate::PageOptions<'_>,
        ) -> Result<$crate::Page, $crate::Error> {
            self.page($crate::Rows::Partition { key: key.as_ref(), range }, options)$(.$await)?
        }

        /// Reads the rows that carry `term` in the index `name`, up to the limit or about 16 MiB.
        pub $($async)? fn lookup(
            &self,
            name: &str,
            term: impl AsRef<[u8]>,
            options: $crate::PageOptions<'_>,
        ) -> Result<$crate::Page, $crate::Error> {
            self.page($crate::Rows::Term { name, term: term.as_ref() }, options)$(.$await)?
        }

        /// Asks again and again until the page is full or the rows end. The timeout is for each ask.
        pub $($async)? fn page(
            &self,
            rows: $crate::Rows<'_>,
            options: $crate::PageOptions<'_>,
        ) -> Result<$crate::Page, $crate::Error> {
            let mut page = $crate::Page { entries: Vec::new(), cursor: options.cursor.cloned() };
            let (mut limit, mut bytes) = (options.limit, 0);
            loop {
                let options = $crate::PageOptions { limit, cursor: page.cursor.as_ref(), ..options };
                let output = self.run(Request::Page { rows, options })$(.$await)??;
                let more = $crate::operations::output!(Page, output);
                limit = limit.saturating_sub(more.entries.len() as u32);
                bytes += more.entries.iter().map(|entry| entry.value.len()).sum::<usize>();
                page.entries.extend(more.entries);
                page.cursor = more.cursor;
                if limit == 0 || page.cursor.is_none() || bytes >= $crate::limits::BATCH_BYTES_MAX {
                    return Ok(page);
                }
            }
        }

        /// Reads a row of a `siblings` table, and replaces the siblings that it found, if any, with
        /// what `merge` makes of them. A write that comes in between becomes a sibling.
        pub $($async)? fn merge<V: AsRef<[u8]>>(
            &self,
            key: impl AsRef<[u8]>,
            options: $crate::WriteOptions<'_>,
            merge: impl FnOnce(&[bytes::Bytes]) -> V,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let $crate::WriteOptions { table, sort, level, .. } = options;
            let read = $crate::GetOptions { table, sort, level, ..Default::default() };
            let entry = self.get_with(key.as_ref(), read)$(.$await)??;
            let (siblings, context) = $crate::Entry::to_merge(entry.as_ref())?;
            let value = merge(&siblings);
            let options = $crate::WriteOptions { context: context.as_ref(), ..options };
            self.put_with(key, value, options)$(.$await)?
        }

        /// Adds to a counter. One of unknown outcome is never sent again, so it counts at most once.
        pub $($async)? fn increment(
            &self,
            key: impl AsRef<[u8]>,
            delta: i64,
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            self.update(key, &$crate::Change::Increment(delta), options)$(.$await)?
        }

        /// Adds members to a set.
        pub $($async)? fn add_members(
            &self,
            key: impl AsRef<[u8]>,
            members: &[impl AsRef<[u8]>],
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let add = members.iter().map(|member| member.as_ref().to_vec()).collect();
            self.update(key, &$crate::Change::Members { add, remove: Vec::new() }, options)$(.$await)?
        }

        /// Removes members from a set. A concurrent add of one of them wins.
        pub $($async)? fn remove_members(
            &self,
            key: impl AsRef<[u8]>,
            members: &[impl AsRef<[u8]>],
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let remove = members.iter().map(|member| member.as_ref().to_vec()).collect();
            self.update(key, &$crate::Change::Members { add: Vec::new(), remove }, options)$(.$await)?
        }

        /// Makes any one change to a counter or a set.
        pub $($async)? fn update(
            &self,
            key: impl AsRef<[u8]>,
            change: &$crate::Change,
            options: $crate::WriteOptions<'_>,
        ) -> Result<$crate::Receipt, $crate::Error> {
            let request = Request::Update { key: key.as_ref(), change, options };
            Ok($crate::operations::output!(Written, self.run(request)$(.$await)??))
        }

        /// Runs requests side by side, in no order, and gives their results in the order asked.
        pub $($async)? fn run_all(&self, requests: &[Request<'_>]) -> Vec<Result<Output, $crate::Error>> {
            self.call_all(requests, self.timeout.unwrap_or($crate::core::TIMEOUT_DEFAULT))$(.$await)?
        }

        /// The nodes that hold a key of `table`, first choice first.
        pub $($async)? fn locate(
            &self,
            table: &str,
            key: impl AsRef<[u8]>,
        ) -> Result<Vec<$crate::Member>, $crate::Error> {
            let request = Request::Locate { key: key.as_ref(), table };
            Ok($crate::operations::output!(Replicas, self.run(request)$(.$await)??))
        }

        /// The cluster's members and tables, as a node now knows them.
        pub $($async)? fn cluster(&self) -> Result<std::sync::Arc<$crate::Cluster>, $crate::Error> {
            Ok($crate::operations::output!(Cluster, self.run(Request::Describe)$(.$await)??))
        }

        /// Each node's health and figures, and what an operator should know.
        pub $($async)? fn status(&self) -> Result<$crate::Status, $crate::Error> {
            Ok(*$crate::operations::output!(Status, self.run(Request::Status)$(.$await)??))
        }

        /// The tables, oldest first.
        pub $($async)? fn tables(&self) -> Result<Vec<$crate::Table>, $crate::Error> {
            Ok(self.cluster()$(.$await)??.tables.clone())
        }

        /// Creates a table. If the outcome is unknown, [`tables`](Self::tables) shows it.
        pub $($async)? fn create_table(&self, spec: &$crate::TableSpec) -> Result<(), $crate::Error> {
            self.run(Request::CreateTable(spec))$(.$await)?.map(drop)
        }

        /// Drops a table with all its rows.
        pub $($async)? fn drop_table(&self, name: &str) -> Result<(), $crate::Error> {
            self.run(Request::DropTable(name))$(.$await)?.map(drop)
        }

        /// Drains or removes a node, alters a table, or aborts or throttles moves. It returns once the
        /// order is agreed, and [`status`](Self::status) shows how its move goes on.
        pub $($async)? fn order(&self, order: &$crate::Order) -> Result<(), $crate::Error> {
            self.run(Request::Order(order))$(.$await)?.map(drop)
        }

        /// What each node has measured of itself. Give it a timeout, since a frozen node is waited for.
        pub $($async)? fn vitals(&self) -> Result<Vec<$crate::NodeOutcome<$crate::vitals::Vitals>>, $crate::Error> {
            self.on_every_node(Request::Vitals, |output| *$crate::operations::output!(Vitals, output))$(.$await)?
        }

        /// Makes a client token. The cluster does not keep its text, so it is given only here.
        pub $($async)? fn create_token(
            &self,
            options: $crate::TokenOptions<'_>,
        ) -> Result<($crate::GrantId, $crate::Credential), $crate::Error> {
            let $crate::TokenOptions { name, is_read_only, table } = options;
            let cluster = self.status()$(.$await)??.cluster;
            let table = table.map(|name| cluster.table_named(name).map(|table| table.id)).transpose();
            let table = table.map_err($crate::Error::invalid)?;
            let grant = $crate::Grant { id: $crate::GrantId(fastrand::u64(..)), name, is_read_only, table };
            let output = self.run(Request::Grant(&grant))$(.$await)??;
            Ok((grant.id, *$crate::operations::output!(Token, output)))
        }

        /// Ends a client token, on open connections too. [`status`](Self::status) lists them.
        pub $($async)? fn revoke_token(&self, id: $crate::GrantId) -> Result<(), $crate::Error> {
            self.run(Request::Revoke(id))$(.$await)?.map(drop)
        }

        /// Writes the memtables of every reachable node to SSTables. Look at each node's result.
        pub $($async)? fn flush(&self) -> Result<Vec<$crate::NodeOutcome>, $crate::Error> {
            self.on_every_node(Request::Flush, drop)$(.$await)?
        }

        /// Compacts every reachable node, which may take hours. Look at each node's result.
        pub $($async)? fn compact(&self) -> Result<Vec<$crate::NodeOutcome>, $crate::Error> {
            self.on_every_node(Request::Compact, drop)$(.$await)?
        }

        /// Has every reachable node lead its share of a comparison of all replicas, which may take
        /// hours. Look at each node's result.
        pub $($async)? fn repair(
            &self,
        ) -> Result<Vec<$crate::NodeOutcome<$crate::RepairTally>>, $crate::Error> {
            let tally = |output| *$crate::operations::output!(Repaired, output);
            self.on_every_node(Request::Repair, tally)$(.$await)?
        }

        /// Has every reachable node give up the rows that damage has taken from it and that no replica
        /// which is up can make good. They are then absent, or as an older version had them.
        pub $($async)? fn accept_loss(&self) -> Result<Vec<$crate::NodeOutcome>, $crate::Error> {
            self.on_every_node(Request::AcceptLoss, drop)$(.$await)?
        }

        $($async)? fn run(&self, request: Request<'_>) -> Result<Output, $crate::Error> {
            self.call(request, self.timeout.unwrap_or($crate::core::TIMEOUT_DEFAULT))$(.$await)?
        }

        $($async)? fn on_every_node<T>(
            &self,
            request: fn($crate::NodeId) -> Request<'static>,
            unwrap: fn(Output) -> T,
        ) -> Result<Vec<$crate::NodeOutcome<T>>, $crate::Error> {
            let members = self.cluster()$(.$await)??.members.clone();
            let requests: Vec<_> = members.iter().map(|member| request(member.id)).collect();
            let timeout = self.timeout.unwrap_or($crate::core::TIMEOUT_MAX);
            let results = self.call_all(&requests, timeout)$(.$await)?;
            let outcome = |(node, result): (_, Result<_, _>)| $crate::NodeOutcome {
                node,
                result: result.map(unwrap),
            };
            Ok(members.into_iter().zip(results).map(outcome).collect())
        }
    };
}

/// Unwraps the one kind of output that the core gives for a request.
macro_rules! output {
    ($variant:ident, $output:expr) => {
        match $output {
            Output::$variant(inner) => inner,
            other => unreachable!("{other:?} is the output of another request"),
        }
    };
}

pub(crate) use {operations, output};
