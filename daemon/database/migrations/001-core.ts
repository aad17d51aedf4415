export default `
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

CREATE TABLE tokens (
  hash        TEXT PRIMARY KEY,
  identity    TEXT NOT NULL,    -- owns jobs and sessions, and outlives a rotation
  name        TEXT NOT NULL,
  scopes      TEXT NOT NULL,
  roots       TEXT,             -- null follows the daemon's, as does max_sandbox
  max_sandbox TEXT,
  local       INTEGER NOT NULL, -- short-lived, minted by a command that can write the home
  created_at  INTEGER NOT NULL,
  expires_at  INTEGER,
  revoked_at  INTEGER
) STRICT;
CREATE UNIQUE INDEX tokens_name ON tokens (name COLLATE NOCASE) WHERE revoked_at IS NULL AND NOT local;

CREATE TABLE audit (
  id      INTEGER PRIMARY KEY,
  at      INTEGER NOT NULL,
  actor   TEXT NOT NULL,
  action  TEXT NOT NULL,
  subject TEXT NOT NULL
) STRICT;

-- Rows never expire: one that did would make a token's session look like a person's.
CREATE TABLE sessions (
  id         TEXT PRIMARY KEY,
  owner      TEXT,             -- null for a session that a person made in dsh
  cwd        TEXT NOT NULL,    -- the directory that authorises it
  workdir    TEXT NOT NULL,    -- where its agent works: cwd, or a clone of it
  provider   TEXT,
  model      TEXT,
  effort     TEXT,
  preset     TEXT NOT NULL,
  sandbox    TEXT NOT NULL,
  approval   TEXT NOT NULL,
  title      ANY,
  pooled     INTEGER NOT NULL,
  stored     INTEGER NOT NULL, -- dsh has flushed it, so it must never be created again
  created_at INTEGER NOT NULL,
  use_order  INTEGER NOT NULL
) STRICT;
CREATE INDEX sessions_pool ON sessions (owner, cwd, use_order) WHERE pooled;
CREATE INDEX sessions_use ON sessions (use_order);

-- Narrow, so that lists stay quick; the text is in job_texts.
CREATE TABLE jobs (
  seq             INTEGER PRIMARY KEY AUTOINCREMENT,
  id              TEXT NOT NULL UNIQUE,
  kind            TEXT NOT NULL,
  owner           TEXT NOT NULL,
  caller          TEXT NOT NULL,
  idempotency_key TEXT,
  fingerprint     TEXT,
  session_id      TEXT NOT NULL,
  cwd             TEXT NOT NULL,
  workdir         TEXT NOT NULL,
  locking         TEXT NOT NULL,
  status          TEXT NOT NULL,
  phase           TEXT,
  attempt         INTEGER NOT NULL DEFAULT 0,
  resumed         INTEGER NOT NULL DEFAULT 0,
  stop            TEXT,
  overlapped      INTEGER NOT NULL DEFAULT 0,
  tokens          INTEGER NOT NULL DEFAULT 0,
  title           ANY NOT NULL,
  error           ANY,
  created_at      INTEGER NOT NULL,
  started_at      INTEGER,
  seen_at         INTEGER,     -- when it was last known to be running in dsh
  finished_at     INTEGER
) STRICT;
CREATE UNIQUE INDEX jobs_idempotency ON jobs (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_owner ON jobs (owner, seq);
CREATE INDEX jobs_owner_status ON jobs (owner, status, seq);
CREATE INDEX jobs_status ON jobs (status, seq);
CREATE INDEX jobs_session ON jobs (session_id, seq);
CREATE INDEX jobs_finished ON jobs (finished_at) WHERE finished_at IS NOT NULL;

CREATE TABLE job_texts (
  job_id TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  name   TEXT NOT NULL,
  value  ANY NOT NULL,
  PRIMARY KEY (job_id, name)
) STRICT;

-- Kept by triggers, so that counting does not grow with the number of jobs.
CREATE TABLE job_counts (
  owner  TEXT NOT NULL,
  status TEXT NOT NULL,
  count  INTEGER NOT NULL,
  PRIMARY KEY (owner, status)
) STRICT, WITHOUT ROWID;
CREATE TRIGGER job_added AFTER INSERT ON jobs BEGIN
  INSERT INTO job_counts VALUES (new.owner, new.status, 1) ON CONFLICT DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER job_moved AFTER UPDATE OF status ON jobs BEGIN
  UPDATE job_counts SET count = count - 1 WHERE owner = old.owner AND status = old.status;
  INSERT INTO job_counts VALUES (new.owner, new.status, 1) ON CONFLICT DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER job_removed AFTER DELETE ON jobs BEGIN
  UPDATE job_counts SET count = count - 1 WHERE owner = old.owner AND status = old.status;
END;
`
