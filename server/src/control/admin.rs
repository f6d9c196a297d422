//! An operator's commands.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::DEFAULT_TABLE;
use ringkv_wire::message::{Admin, Answer, Failure};

use super::Control;
use super::change::Change;
use crate::error::invalid;
use crate::mail::Duty;

impl<E: Env> Control<E> {
    pub(super) async fn administer(self: &Rc<Self>, command: Admin, deadline: Duration) -> Answer {
        let outcome = match command {
            Admin::Status => return Answer::Status(Box::new(self.status().await)),
            Admin::CreateTable(spec) => self.propose(&Change::CreateTable(spec), deadline).await,
            Admin::DropTable { name } => self.drop_table(&name, deadline).await,
            Admin::Flush => self.shards.work(Duty::Flush).await.map(drop).map_err(Into::into),
            Admin::Compact => self.shards.work(Duty::Compact).await.map(drop).map_err(Into::into),
            Admin::Repair => return Answer::Repaired(Box::new(self.repair_own_share().await)),
        };
        outcome.map_or_else(Answer::from, |()| Answer::Done)
    }

    async fn drop_table(self: &Rc<Self>, name: &str, deadline: Duration) -> Result<(), Failure> {
        if name == DEFAULT_TABLE {
            return Err(invalid("the default table always exists and cannot be dropped"));
        }
        let table = self.cluster().table_named(name).map_err(invalid)?.id;
        self.propose(&Change::DropTable(table), deadline).await
    }
}
