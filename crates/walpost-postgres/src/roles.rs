//! What a role is, and how this kind of server grants it replication.

use serde::Deserialize;
use walpost_core::{Result, quote_identifier};

use crate::{Connection, literal};

#[derive(Debug, Deserialize)]
pub struct Role {
    pub name: String,
    pub exists: bool,
    pub superuser: bool,
    pub provider: Provider,
}

/// Managed servers have no superuser, and their own ways to the same ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Provider {
    Rds,
    CloudSql,
    Azure,
    SelfHosted,
}

/// Tells the provider by the roles that it creates.
pub(crate) const PROVIDER_SQL: &str = "CASE WHEN to_regrole('rds_replication') IS NOT NULL THEN 'Rds'
    WHEN to_regrole('cloudsqlsuperuser') IS NOT NULL THEN 'CloudSql'
    WHEN to_regrole('azure_pg_admin') IS NOT NULL THEN 'Azure' ELSE 'SelfHosted' END";

impl Role {
    pub async fn find(connection: &mut Connection, name: &str) -> Result<Self> {
        let sql = format!(
            "SELECT json_build_object('name', wanted, 'exists', oid IS NOT NULL, 'superuser', rolsuper IS TRUE, 'provider', {PROVIDER_SQL})
            FROM (SELECT {}::text) AS one (wanted) LEFT JOIN pg_roles ON rolname = wanted",
            literal(name)
        );
        connection.json(&sql).await
    }

    pub fn replication_grant(&self) -> String {
        let name = quote_identifier(&self.name);
        match self.provider {
            Provider::Rds => format!("GRANT rds_replication TO {name};"),
            _ => format!("ALTER ROLE {name} REPLICATION;"),
        }
    }
}

impl Provider {
    /// How to get `wal_level = logical`, as SQL or a SQL comment.
    pub fn wal_level_sql(self) -> &'static str {
        match self {
            Self::Rds => {
                "-- on RDS and Aurora, set rds.logical_replication = 1 in the parameter group, and reboot"
            }
            Self::CloudSql => {
                "-- on Cloud SQL, set the flag cloudsql.logical_decoding = on, which restarts the instance"
            }
            Self::Azure => {
                "-- on Azure, set the server parameter wal_level to logical, and restart the server"
            }
            Self::SelfHosted => "ALTER SYSTEM SET wal_level = logical;  -- then restart PostgreSQL",
        }
    }
}
