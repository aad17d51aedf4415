export default `
-- Null unless the status is 'error', and for a task that failed under an earlier schema.
ALTER TABLE jobs ADD COLUMN error_code TEXT;
`
