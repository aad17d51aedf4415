export default `
CREATE TABLE clones (
  workdir    TEXT PRIMARY KEY, -- where the agent works
  session_id TEXT NOT NULL,
  origin     TEXT NOT NULL,    -- the directory that workdir is a copy of
  source     TEXT NOT NULL,    -- the top of origin's repository, else origin
  holder     TEXT NOT NULL,    -- the directory around the clone, which goes with it
  made       INTEGER NOT NULL DEFAULT 0,
  base       TEXT,             -- the commit that it started from: empty before a first one, null for a plain folder
  branch     TEXT,             -- the branch last made from it, and where that was left
  tip        TEXT
) STRICT;

-- One row for each measured job. Its patch is a file.
CREATE TABLE changes (
  seq        INTEGER PRIMARY KEY,
  job_id     TEXT NOT NULL UNIQUE,
  session_id TEXT NOT NULL,
  workdir    TEXT NOT NULL,
  problem    TEXT,             -- why there is no patch
  bytes      INTEGER NOT NULL, -- of the patch's files
  state      TEXT NOT NULL
) STRICT;
CREATE INDEX changes_unapplied ON changes (session_id) WHERE state = 'unapplied';
CREATE INDEX changes_droppable ON changes (seq, bytes) WHERE bytes > 0 AND state != 'unapplied';
CREATE INDEX changes_workdir ON changes (workdir, seq);

-- An apply or revert, from before its first write until nothing of it is left in the directory.
CREATE TABLE patchings (
  id        TEXT PRIMARY KEY,
  directory TEXT NOT NULL,
  job_ids   TEXT NOT NULL,
  outcome   TEXT NOT NULL      -- the state of those jobs' changes, once it has finished
) STRICT;

-- Directories to delete as soon as dsh is there to do it.
CREATE TABLE trash (path TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;
`
