export default `
-- Both are null for a patch of an earlier schema, until it is converted. After a failed measurement in a
-- clone, only after_tree is null.
ALTER TABLE changes ADD COLUMN before_tree TEXT;
ALTER TABLE changes ADD COLUMN after_tree TEXT;
ALTER TABLE changes ADD COLUMN merged_into TEXT;  -- the later task whose change includes this one
ALTER TABLE changes ADD COLUMN applied_trees TEXT; -- JSON: the origin's trees around the apply
ALTER TABLE changes ADD COLUMN applied_paths TEXT NOT NULL DEFAULT '[]'; -- the globs of partial applies
ALTER TABLE changes ADD COLUMN branch_commit ANY; -- JSON: the message and time of its commit
CREATE INDEX changes_merged ON changes (merged_into) WHERE merged_into IS NOT NULL;

-- JSON. Null until the clone is created, and for a clone of an earlier schema until it is converted.
ALTER TABLE clones ADD COLUMN trees TEXT;

-- JSON: the updates to store when the operation has finished.
ALTER TABLE patchings RENAME COLUMN outcome TO effects;
UPDATE patchings SET effects = json_object('taskIds', json(job_ids), 'state', effects);
ALTER TABLE patchings DROP COLUMN job_ids;
`
