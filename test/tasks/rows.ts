export const createTaskRow = (fields) => ({
  kind: 'task',
  owner: 'owner',
  caller: 'caller',
  sessionId: 'session',
  cwd: '/work',
  workdir: '/work',
  locking: 'exclusive',
  title: 'A task',
  keyHash: null,
  fingerprint: null,
  ...fields,
})
