export default `
-- Both are null for a task that was accepted before dsh first connected, until it finishes.
ALTER TABLE jobs ADD COLUMN provider TEXT;
ALTER TABLE jobs ADD COLUMN model TEXT;
UPDATE jobs SET (provider, model) = (SELECT provider, model FROM sessions WHERE sessions.id = session_id);
ALTER TABLE jobs ADD COLUMN held_since INTEGER; -- set while its model requests fail because of the provider

CREATE TABLE dependencies (
  job_id        TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  dependency_id TEXT NOT NULL, -- stays when that task expires
  PRIMARY KEY (job_id, dependency_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX dependencies_reverse ON dependencies (dependency_id);
ALTER TABLE jobs ADD COLUMN candidate_of TEXT; -- the task that selects among this one and its siblings
ALTER TABLE jobs ADD COLUMN retry_of TEXT;
CREATE INDEX jobs_candidates ON jobs (candidate_of) WHERE candidate_of IS NOT NULL;
CREATE UNIQUE INDEX jobs_retries ON jobs (retry_of) WHERE retry_of IS NOT NULL;
CREATE INDEX jobs_keys ON jobs (finished_at) WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_workdir ON jobs (workdir, status);

-- Set on a clone's copy of the change of a dependency. The job_id of such a row is not that of a task.
ALTER TABLE changes ADD COLUMN source_id TEXT;
CREATE INDEX changes_source ON changes (source_id) WHERE source_id IS NOT NULL;
-- The changes that keep their clones and tasks from being deleted. A candidate's does until the best is applied.
CREATE VIEW retained_changes AS
  SELECT session_id, workdir FROM changes
   WHERE state = 'unapplied' AND source_id IS NULL
     AND NOT EXISTS (SELECT 1 FROM jobs JOIN changes AS best ON best.job_id = jobs.candidate_of
                      WHERE jobs.id = changes.job_id AND best.state != 'unapplied');
CREATE TRIGGER clone_removed AFTER DELETE ON clones BEGIN
  UPDATE changes SET state = 'discarded' WHERE workdir = old.workdir AND state = 'unapplied';
  -- The objects of a copy are deleted with its clone. Those of its source remain.
  UPDATE changes SET before_tree = source.before_tree, after_tree = source.after_tree FROM changes AS source
   WHERE changes.workdir = old.workdir AND changes.merged_into IS NULL AND source.job_id = changes.source_id;
END;
-- Set until the clone of a task with dependencies is created. It does not count against maxClones before that.
ALTER TABLE clones ADD COLUMN deferred INTEGER NOT NULL DEFAULT 0;
CREATE INDEX clones_counted ON clones (deferred);

ALTER TABLE tokens ADD COLUMN repositories TEXT; -- a JSON list of globs

CREATE TABLE remote_origins (
  directory          TEXT PRIMARY KEY,
  address            TEXT NOT NULL,
  ref                TEXT NOT NULL,
  fetched_commit     TEXT,
  checked_out_commit TEXT, -- null during a checkout
  used_at            INTEGER NOT NULL
) STRICT;

-- MCP tasks that completed before their task finished, for each token that polls them.
CREATE TABLE mcp_task_completions (
  job_id   TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
  identity TEXT NOT NULL,
  PRIMARY KEY (job_id, identity)
) STRICT, WITHOUT ROWID;

-- The unused codes of login links for the panel.
CREATE TABLE panel_logins (hash TEXT PRIMARY KEY, expires_at INTEGER NOT NULL) STRICT;

-- Webhook receivers that responded with 410.
CREATE TABLE disabled_receivers (
  receiver TEXT PRIMARY KEY,
  url_hash TEXT NOT NULL
) STRICT, WITHOUT ROWID;
`
