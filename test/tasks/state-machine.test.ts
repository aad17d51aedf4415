import { expect, test } from 'vitest'
import { Config } from '../../daemon/config/schema.ts'
import { decideNextAction } from '../../daemon/tasks/state-machine.ts'

const NOW = 10_000_000
const TASK = {
  kind: 'task',
  phase: 'working',
  stop: null,
  locking: 'exclusive',
  tokens: 0,
  resumed: 0,
  heldSince: null,
  attempt: 0,
  seenAt: NOW,
}
const OBSERVATION = { request: {}, record: {}, config: Config.parse({}), now: NOW, isMessageSent: true }

const completed = { kind: 'completed' }
const createTurn = (fields = {}) => ({
  state: 'ended',
  ending: completed,
  lost: false,
  tail: 'Done.',
  unfinished: { subagents: 0, commands: 0, goal: false },
  usage: { inputTokens: 60, outputTokens: 30, cacheReadTokens: 10 },
  ...fields,
})
const runningTurn = createTurn({ state: 'running' })
const withSubagent = { unfinished: { subagents: 1, commands: 0, goal: false } }
const report = { ending: completed, text: 'Done.', stopped: [] }
const usedTools = { report: { toolCallCount: 1 } }
const error = { code: 'forbidden', message: 'Outside the roots.' }
const limitError = { code: 'resource_limit_exceeded', message: 'Out of memory.' }
const measurement = { files: [], warnings: [] }

const observeTurn = (ending, text = 'Done.') => ({
  result: { type: 'turn_collected', turn: createTurn({ ending }), report: { ending, text } },
})
const observeVerify = (exitCode, attempts, sandboxError?) => ({
  result: {
    type: 'verify_finished',
    verification: { exitCode, attempts, passed: exitCode === 0 },
    sandboxError,
  },
})
const observeSetup = (exitCode) => ({
  result: { type: 'clone_prepared', setup: { exitCode, outputTail: '' } },
})
const createFinish = (status) => ({ type: 'finish', outcome: { status } })
const createFailure = (errorCode) => ({ type: 'finish', outcome: { status: 'error', errorCode } })
const autoApply = { autoApply: true, verify: 'true', verifyRetries: 0 }
const merge = { count: 1, attempt: 0, earlierMessageCount: 0 }
const observeMerge = (conflicts, tree = 'merged') => ({
  request: autoApply,
  record: { merge, verifiedTree: 'verified' },
  result: { type: 'origin_merged', conflicts, tree },
})
const observeMeasurement = (fields, record = {}) => ({
  request: autoApply,
  record: { verdict: { status: 'done' }, ...record },
  result: { type: 'changes_measured', measurement: { ...measurement, ...fields } },
})
const observeApply = (outcome, count = 1) => ({
  record: { merge: { count } },
  result: { type: 'apply_finished', outcome, measurement },
})
const applicable = { pendingWork: 'applicable' }
const interrupted = observeTurn({ kind: 'interrupted' })

// prettier-ignore
test.each([
  ['a preparing task', { phase: 'preparing' }, {}, { type: 'prepare_clone' }],
  ['a passed setup', { phase: 'preparing' }, observeSetup(0), { type: 'enter_phase', phase: 'working' }],
  ['a failed setup', { phase: 'preparing' }, observeSetup(1), createFailure('setup_failed')],

  ['no status from dsh', {}, {}, { type: 'start_turn' }],
  ['a running turn', {}, { turn: runningTurn, request: { maxTokens: 101 } }, { type: 'wait' }],
  ['a running subagent', {}, { turn: createTurn(withSubagent) }, { type: 'wait' }],
  ['a lost subagent', {}, { turn: createTurn({ ...withSubagent, lost: true }) }, { type: 'collect_turn' }],
  ['an exhausted budget', { tokens: 1 }, { turn: runningTurn, request: { maxTokens: 101 } }, { type: 'request_stop', reason: 'tokens' }],
  ['an ended turn over its budget', {}, { turn: createTurn(), request: { maxTokens: 1 } }, { type: 'collect_turn' }],

  ['an answer without tools', {}, observeTurn(completed), createFinish('done')],
  ['an answer with tools', {}, { ...observeTurn(completed), record: usedTools }, { type: 'enter_measuring' }],
  ['a read-only answer with tools', { locking: 'none' }, { ...observeTurn(completed), record: usedTools }, createFinish('done')],
  ['an answer to verify', {}, { ...observeTurn(completed), request: { verify: 'true' } }, { phase: 'verifying' }],
  ['an empty answer', {}, observeTurn(completed, ' '), createFailure('empty_answer')],
  ['a rejected key', {}, observeTurn({ kind: 'error', code: 'AUTH' }), createFailure('model_auth_failed')],
  ['an insufficient balance', {}, observeTurn({ kind: 'error', code: 'HTTP_402' }), createFailure('model_quota_exceeded')],

  ['an interruption', { resumed: 1 }, interrupted, { type: 'send_message', isResume: true }],
  ['a full disk', {}, observeTurn({ kind: 'error', errorCode: 'disk_full' }), { type: 'send_message', isResume: true }],
  ['an interruption at maxResumes', { resumed: 2 }, interrupted, createFailure('interrupted')],
  ['an interruption past resumeWindowMs', { seenAt: 0 }, interrupted, createFailure('interrupted')],

  ['a verifying task', { phase: 'verifying' }, {}, { type: 'run_verify' }],
  ['a passed verify', { phase: 'verifying' }, observeVerify(0, 2), createFinish('done')],
  ['a passed verify that may have written files', { phase: 'verifying' }, { ...observeVerify(0, 1), record: { verify: {} } }, { type: 'enter_measuring' }],
  ['an answer with protected paths', {}, { ...observeTurn(completed), request: { protectedPaths: ['a'] } }, { phase: 'verifying' }],
  ['a first failed verify', { phase: 'verifying' }, observeVerify(1, 1), { type: 'send_message', isResume: false }],
  ['a last failed verify', { phase: 'verifying' }, observeVerify(1, 2), createFailure('verify_failed')],
  ['a verify at a limit', { phase: 'verifying' }, observeVerify(null, 1, limitError), createFailure('resource_limit_exceeded')],

  ['a stop in a turn', { stop: 'cancel' }, { turn: runningTurn }, { type: 'abort_turn' }],
  ['a stop in verify', { stop: 'cancel', phase: 'verifying' }, {}, { type: 'cancel_commands' }],
  ['a stop while measuring', { stop: 'cancel', phase: 'measuring' }, {}, { type: 'measure_changes' }],
  ['cancelled commands', { stop: 'timeout' }, { result: { type: 'commands_cancelled' } }, createFailure('timed_out')],
  ['an aborted turn', { stop: 'stalled' }, { result: { type: 'turn_aborted', report: { ...report, text: '' } } }, createFailure('stalled')],
  ['a stop after the answer', { stop: 'cancel' }, { result: { type: 'turn_aborted', report } }, { type: 'query_turn' }],
  ['a stop after all work', { stop: 'cancel' }, { result: { type: 'turn_queried', turn: createTurn() } }, createFinish('done')],
  ['a stop with a lost subagent', { stop: 'cancel' }, { result: { type: 'turn_queried', turn: createTurn(withSubagent) } }, createFinish('cancelled')],

  ['a measurement', { phase: 'measuring', stop: 'cancel' }, { record: { verdict: { status: 'done' } }, result: { type: 'changes_measured', measurement } }, createFinish('done')],
  ['a prepared update', { phase: 'preparing' }, { ...observeSetup(0), request: { isUpdate: true } }, { phase: 'merging' }],
  ['a merging task', { phase: 'merging' }, {}, { type: 'merge_origin' }],
  ['a stop while merging', { phase: 'merging', stop: 'cancel' }, {}, { type: 'cancel_commands' }],
  ['a merge that changed the files', { phase: 'merging' }, observeMerge([]), { phase: 'verifying' }],
  ['a merge that left the verified files', { phase: 'merging' }, observeMerge([], 'verified'), { type: 'enter_measuring' }],
  ['a conflict', { phase: 'merging', attempt: 2 }, observeMerge(['a']), { type: 'send_message' }],
  ['a conflict after a resume', { phase: 'merging', attempt: 3, resumed: 1 }, observeMerge(['a']), { type: 'send_message' }],
  ['a last conflict', { phase: 'merging', attempt: 3 }, observeMerge(['a']), { outcome: { errorCode: 'merge_failed' } }],
  ['a failure after a merge', { phase: 'verifying' }, { ...observeVerify(1, 2), request: autoApply, record: { merge } }, { type: 'send_message' }],
  ['a last failure after a merge', { phase: 'verifying', attempt: 3 }, { ...observeVerify(1, 5), request: autoApply, record: { merge } }, { outcome: { errorCode: 'verify_failed' } }],
  ['verified work', { phase: 'measuring' }, observeMeasurement(applicable), { phase: 'merging' }],
  ['merged and verified work', { phase: 'measuring' }, observeMeasurement(applicable, { merge }), { type: 'apply_changes' }],
  ['work that changed since the merge', { phase: 'measuring', attempt: 1 }, observeMeasurement(applicable, { merge }), { phase: 'merging' }],
  ['work that needs a review', { phase: 'measuring' }, observeMeasurement({ pendingWork: 'needs_review' }, { merge }), createFinish('done')],
  ['work that was not measured', { phase: 'measuring' }, observeMeasurement({ files: null }, { merge }), createFinish('done')],
  ['a stop before the apply', { phase: 'measuring', stop: 'cancel' }, observeMeasurement(applicable, { merge }), createFinish('cancelled')],
  ['a stop after the apply', { phase: 'measuring', stop: 'cancel' }, observeMeasurement({}, { merge }), createFinish('done')],
  ['an apply', { phase: 'measuring' }, observeApply('applied'), createFinish('done')],
  ['a changed origin', { phase: 'measuring' }, observeApply('origin_changed'), { phase: 'merging' }],
  ['an origin that keeps changing', { phase: 'measuring' }, observeApply('origin_changed', 10), createFailure('merge_failed')],
  ['a failed apply', { phase: 'measuring' }, observeApply(error), createFailure('merge_failed')],

  ['a compaction', { kind: 'compaction' }, {}, { type: 'compact_session' }],
  ['a busy session', { kind: 'compaction' }, { result: { type: 'session_compacted', busyMessage: '' } }, createFailure('session_busy')],

  ['an error before delivery', {}, { error, isMessageSent: false }, createFailure('forbidden')],
  ['an error after delivery', {}, { error }, { type: 'abort_turn' }],
  ['an error and no report', {}, { error, result: { type: 'turn_aborted' } }, { type: 'enter_measuring' }],
  ['an error while measuring', { phase: 'measuring' }, { error, record: { verdict: { status: 'done' } } }, { ...createFinish('done'), measurement: { files: null } }],
])('decides the action for %s', (_name, task, observation, expected) => {
  expect(decideNextAction({ ...TASK, ...task }, { ...OBSERVATION, ...observation })).toMatchObject(expected)
})
