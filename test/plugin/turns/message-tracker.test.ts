import { describe, expect, test } from 'vitest'
import { SessionState } from '../../../plugin/sessions/session-state.ts'
import { MessageTracker } from '../../../plugin/turns/message-tracker.ts'
import { REPORT_LIMITS } from '../../../shared/turns.ts'
import {
  createAssistantMessage,
  createTurnStart,
  createToolCall,
  createClaimEvent,
  createDiscardEvent,
  createTurnEnd,
  createEvent,
  createInsertEvent,
  createLog,
  createMessage,
  createOpenTurn,
  createToolResult,
  createCompletedTurn,
} from '../events.ts'
import type { EventDraft } from '../events.ts'

const taskMessage = createMessage('task')
const userMessage = createMessage('user')
const resumeEvent = createEvent('session/end-seed')
const createSubagentNotice = (child: string) =>
  createMessage('notice', '', { kind: 'subagent-settled', senderSessionId: child })
const createJobNotice = (id: string) =>
  createMessage('notice', `background job ${id} (bash: x) finished`, { kind: 'plugin', plugin: 'tool-jobs' })
const subagentEvents = [createToolCall('a', 'subagent', {}), createToolResult('a', 'started subagent child')]
const backgroundJobEvents = [
  createToolCall('b', 'bash', { command: 'x' }),
  createToolResult('b', 'started background job bash-1'),
]
const trackMessage = (...drafts: (EventDraft | EventDraft[])[]) =>
  MessageTracker.fromLog('task', createLog(drafts.flat()))

describe('message delivery', () => {
  const disposedTurnEnd = createTurnEnd(1, 'aborted', { reason: { kind: 'disposed' } })
  test.each<[string, EventDraft[], boolean]>([
    ['absent', createCompletedTurn(1, userMessage), true],
    ['pending', [createInsertEvent(taskMessage)], false],
    [
      'claimed by an open turn',
      [createInsertEvent(taskMessage), createTurnStart(1), createClaimEvent()],
      false,
    ],
    [
      'claimed and interrupted before user/message',
      [
        createInsertEvent(taskMessage),
        createTurnStart(1),
        createClaimEvent(),
        createTurnEnd(1, 'interrupted'),
      ],
      true,
    ],
    [
      'claimed and disposed before user/message',
      [createInsertEvent(taskMessage), createTurnStart(1), createClaimEvent(), disposedTurnEnd],
      true,
    ],
    [
      'redelivered after an interruption',
      [
        createInsertEvent(taskMessage),
        createTurnStart(1),
        createClaimEvent(),
        createTurnEnd(1, 'interrupted'),
        resumeEvent,
        createInsertEvent(taskMessage),
      ],
      false,
    ],
    [
      'claimed and failed before user/message',
      [createInsertEvent(taskMessage), createTurnStart(1), createClaimEvent(), createTurnEnd(1, 'error')],
      false,
    ],
    [
      'interrupted after user/message',
      [...createOpenTurn(1, taskMessage), createTurnEnd(1, 'interrupted'), resumeEvent],
      false,
    ],
    [
      'discarded by a user',
      [
        ...createOpenTurn(1, userMessage),
        createInsertEvent(taskMessage),
        createDiscardEvent(),
        createTurnEnd(1),
        resumeEvent,
      ],
      false,
    ],
    [
      'discarded by a shutdown',
      [
        ...createOpenTurn(1, userMessage),
        createInsertEvent(taskMessage),
        createDiscardEvent(),
        createTurnEnd(1, 'interrupted'),
        resumeEvent,
      ],
      true,
    ],
  ])('a message that is %s', (_state, drafts, needsDelivery) => {
    expect(trackMessage(drafts).needsDelivery).toBe(needsDelivery)
  })

  test('matches an inbox removal to its message by index', () => {
    const insertEvents = [createInsertEvent(userMessage), createInsertEvent(taskMessage, 1)]
    expect(trackMessage(insertEvents, createDiscardEvent(0)).delivery).toBe('pending')
    expect(trackMessage(insertEvents, createDiscardEvent(1)).delivery).toBe('discarded')
    expect(
      trackMessage(
        insertEvents,
        createTurnStart(1),
        createClaimEvent(),
        createTurnEnd(1),
        createTurnStart(2),
        createClaimEvent(),
      ).turn,
    ).toBe(2)
  })

  test("a fork's inbox starts empty", () => {
    const log = createLog(
      [
        createInsertEvent(userMessage),
        createInsertEvent(taskMessage),
        createTurnStart(1),
        createClaimEvent(),
      ],
      { seedLength: 1 },
    )
    expect(SessionState.fromLog(log).initialMessages).toEqual([taskMessage])
    expect(
      SessionState.fromLog(createLog([createInsertEvent(taskMessage)], { seedLength: 1 })).messageIds.size,
    ).toBe(0)
  })
})

describe('ownership of a later turn', () => {
  const goal = createEvent('goal/change', { goal: { phase: 'active' } })
  const goalMessage = createMessage('round', '', { kind: 'goal' })
  test.each<[string, EventDraft[], EventDraft[], boolean]>([
    ['its subagent', subagentEvents, createOpenTurn(2, createSubagentNotice('child')), true],
    ["another message's subagent", subagentEvents, createOpenTurn(2, createSubagentNotice('other')), false],
    ['its command', backgroundJobEvents, createOpenTurn(2, createJobNotice('bash-1')), true],
    ["another message's command", backgroundJobEvents, createOpenTurn(2, createJobNotice('bash-2')), false],
    [
      'a command with the same job id after a restart',
      backgroundJobEvents,
      [resumeEvent, ...createOpenTurn(2, createJobNotice('bash-1'))],
      false,
    ],
    ['its goal', [goal], createOpenTurn(2, goalMessage), true],
    ["a user's goal", [], [goal, ...createOpenTurn(2, goalMessage)], false],
    ['a user', subagentEvents, createOpenTurn(2, userMessage), false],
    [
      'a user, together with an owned notice',
      subagentEvents,
      [
        createInsertEvent(createSubagentNotice('child'), 0, 'next-step'),
        createInsertEvent(userMessage),
        createTurnStart(2),
        createClaimEvent('next-step'),
        createClaimEvent(),
      ],
      false,
    ],
  ])('started by %s', (_starter, body, laterEvents, isOwned) => {
    const tracker = trackMessage(
      createCompletedTurn(1, taskMessage, ...body),
      laterEvents,
      createAssistantMessage('Later.'),
      createTurnEnd(2, 'max-tokens'),
    )
    expect([tracker.statistics.text, tracker.ending?.kind]).toEqual(
      isOwned ? ['Later.', 'max-tokens'] : ['', 'completed'],
    )
  })

  test('does not change when the turn claims input of another owner', () => {
    const createNextStepEvents = (input: typeof taskMessage) => [
      createInsertEvent(input, 0, 'next-step'),
      createClaimEvent('next-step'),
    ]
    expect(trackMessage(createOpenTurn(1, taskMessage), createNextStepEvents(userMessage)).isRunning).toBe(
      true,
    )
    expect(
      trackMessage(
        createCompletedTurn(1, taskMessage, ...subagentEvents),
        createOpenTurn(2, userMessage),
        createNextStepEvents(createSubagentNotice('child')),
      ).isRunning,
    ).toBe(false)
  })
})

test('counts only work without a logged completion as lost', () => {
  const startEvents = [...subagentEvents, ...backgroundJobEvents]
  expect(trackMessage(createCompletedTurn(1, taskMessage, ...startEvents), resumeEvent).lostWork).toEqual({
    subagents: 1,
    commands: 1,
    goal: false,
  })
  const jobOutputEvents = [
    createToolCall('c', 'job_output', { job_id: 'bash-1' }),
    createToolResult('c', 'out\n[status: completed, exit code: 0]'),
  ]
  expect(
    trackMessage(
      createCompletedTurn(1, taskMessage, ...startEvents, ...jobOutputEvents),
      createCompletedTurn(2, createSubagentNotice('child')),
      resumeEvent,
    ).lostWork,
  ).toEqual({
    subagents: 0,
    commands: 0,
    goal: false,
  })
})

describe('turn statistics', () => {
  test.each([
    ['ok', 0],
    ['failed\n[exit code: 2]', 2],
    ['[exit code: 2]\nwas only printed', 0],
    ['x\n[exit code: 5]\n\n(9 bytes omitted. Full formatted result stored at: /a. Read it.)', 5],
    ['x\n[killed by signal: SIGKILL]', null],
    ['x\n[timed out after 5ms]', null],
    ['started background job bash-1', null],
  ])('parses the exit code of %j', (text, exitCode) => {
    const { statistics } = trackMessage(
      createCompletedTurn(
        1,
        taskMessage,
        createToolCall('a', 'bash', { command: 'x' }),
        createToolResult('a', text),
      ),
    )
    expect(statistics.toReport().commands).toEqual([{ command: 'x', exitCode }])
  })

  test('keeps the first calls and the last commands of a large turn, with total counts', () => {
    const steps = Array.from({ length: 1000 }, (_, index) => [
      createToolCall(`${index}`, 'bash', { command: `${index}`, description: 'x'.repeat(3000) }),
      createToolResult(`${index}`, 'y'.repeat(3000)),
    ])
    const report = trackMessage(createOpenTurn(1, taskMessage), ...steps).statistics.toReport()
    expect(report).toMatchObject({ toolCallCount: 1000, toolResultCount: 1000, commandCount: 1000 })
    expect([report.toolCalls.length, report.toolResults.length, report.commands.length]).toEqual([
      50, 20, 200,
    ])
    expect([report.commands[0].command, report.commands.at(-1)?.command]).toEqual(['800', '999'])
    expect(report.toolCalls[0].args).toHaveLength(REPORT_LIMITS.itemChars)
  })

  test('ignores invalid JSON arguments and results that compaction rewrote', () => {
    const invalidCall = createEvent('tool/call', { callId: 'a', name: 'bash', arguments: '{"command' })
    const rewrittenResult = { ...createToolResult('a', 'short'), surfaceOp: { op: 'replace' } }
    const { statistics } = trackMessage(
      createCompletedTurn(1, taskMessage, invalidCall, createToolResult('a', 'Error', true), rewrittenResult),
    )
    expect(statistics.toReport()).toMatchObject({ toolCallCount: 1, toolResultCount: 1, commands: [] })
  })
})
