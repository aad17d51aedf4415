import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { ask, escalate, hold, createHttpError, say, tool } from '../../scripts/harness/model.ts'
import { createPlannerPatch } from '../support/planner.ts'
import { waitForResult, runTask, getTaskStatus, submitTask, readText } from '../support/tasks.ts'

const echoToolResults = ({ toolResults }) => say(toolResults.join())

describe.each([
  ['headless', false],
  ['web', true],
])('on the %s profile', (_profile, web) => {
  const stack = useStack({ dsh: { web }, config: { maxAgents: 1 } })
  stack.dsh.options.patch = createPlannerPatch(stack.base)
  const { model, call, callError } = stack

  test('an approval ends the wait, shows its command, and lets the command run', async () => {
    const cwd = stack.createDirectory()
    const task = model.task(escalate('echo yes > approved', 'workspace-write'), say('Done.'))
    const { taskId, sessionId, prompts, ...handle } = await call('agent_run', {
      cwd,
      task,
      sandbox: 'read-only',
    })
    expect(handle).toMatchObject({
      status: 'running',
      phase: 'waiting_input',
      next: expect.stringContaining('prompt_respond'),
    })
    expect(prompts).toMatchObject([
      {
        type: 'approval',
        toolName: 'bash',
        arguments: expect.stringContaining('echo yes > approved'),
        canApprove: true,
      },
    ])
    expect(await call('pending_prompts', { sessionId })).toMatchObject({ total: 1, prompts })

    const promptId = prompts[0].id
    expect((await callError('prompt_respond', { promptId })).error).toContain('decision is required')
    expect(
      (await callError('prompt_respond', { promptId, sessionId: 'other', decision: 'approve' })).error,
    ).toContain(sessionId)
    expect(await call('prompt_respond', { promptId, sessionId, decision: 'Approve' })).toMatchObject({
      ok: true,
      type: 'approval',
      resolved: 'allowed-once',
    })
    expect((await call('task_wait', { taskId })).results).toMatchObject([
      {
        status: 'done',
        evidence: { files: [{ path: 'approved' }], warnings: [expect.stringContaining('Approved: 1 call')] },
      },
    ])
    expect(readText(cwd, 'approved')).toBe('yes\n')
    expect((await callError('prompt_respond', { promptId, decision: 'approve' })).error).toContain(
      'prompt not found',
    )
  })

  test('an approval above the sandbox limit can only be denied, and the model receives the reason', async () => {
    const outsidePath = join(stack.base, 'escaped')
    const task = model.task(escalate(`touch ${outsidePath}`), say('Gave up.'))
    const { taskId, prompts } = await call('agent_run', { cwd: stack.createDirectory(), task })
    const promptId = prompts[0].id
    expect(prompts).toMatchObject([{ canApprove: false, approveCommand: `dsh-sidecar approve ${promptId}` }])
    expect((await callError('prompt_respond', { promptId, decision: 'approve' })).error).toContain(
      'sandbox limit',
    )
    expect(
      await call('prompt_respond', { promptId, decision: 'deny', answer: 'Stay in the project.' }),
    ).toMatchObject({ resolved: 'rejected' })
    expect((await waitForResult(stack, taskId)).evidence.warnings).toEqual(['Rejected: 1 approval.'])
    expect(model.requestsFor(task).at(-1).text).toContain('Stay in the project.')
    expect(readText(outsidePath)).toBeUndefined()
  })

  test('each question takes its own answer', async () => {
    const questions = [
      { id: 'colour', question: 'Colour?', options: [{ label: 'Red' }, { label: 'Blue' }] },
      { id: 'name', question: 'Name?' },
    ]
    const { taskId, prompts } = await call('agent_run', {
      cwd: stack.createDirectory(),
      task: model.task(tool('ask_user_question', { questions }), echoToolResults),
    })
    const promptId = prompts[0].id
    expect(prompts).toMatchObject([{ type: 'question', questions }])
    expect(
      (await callError('prompt_respond', { promptId, answers: [{ id: 'colour', selected: 'Green' }] })).error,
    ).toContain('Valid values: Red, Blue')
    expect(
      (await callError('prompt_respond', { promptId, answers: [{ id: 'colour', selected: 'Red' }] })).error,
    ).toContain('required for the question "name"')
    expect(
      await call('prompt_respond', {
        promptId,
        answers: [{ id: 'colour', selected: ['blue'] }],
        answer: 'Heron',
      }),
    ).toMatchObject({ answered: 2 })
    expect(JSON.parse((await waitForResult(stack, taskId)).assistantTail).answers).toEqual([
      { id: 'colour', selected: ['Blue'] },
      { id: 'name', selected: [], custom: 'Heron' },
    ])
  })

  test('a plan is read in full, rejected with feedback, and then approved', async () => {
    const plan = `# The plan\n${'step '.repeat(2000)}the last step`
    const review = tool('exit_plan_mode', { plan })
    const task = model.task(review, review, echoToolResults)
    const { taskId, prompts, next } = await call('agent_run', {
      cwd: stack.createDirectory({ plan: '' }),
      task,
    })
    expect(prompts[0].questions).toMatchObject([{ detailCut: true }])
    expect(next).toContain('detail "full"')
    const fullDetail = await call('task_wait', { taskId, detail: 'full' })
    const [{ id, detail, approveLabel }] = fullDetail.prompts[0].questions
    expect(detail).toBe(plan)
    expect(fullDetail.next).toContain('Answer with prompt_respond')

    const promptId = prompts[0].id
    const answers = [{ id, selected: [approveLabel], custom: 'Fine.' }]
    expect((await callError('prompt_respond', { promptId, answers })).error).toContain('Omit custom')
    await call('prompt_respond', { promptId, answer: 'Add a rollback.' })
    const [second] = (await call('task_wait', { taskId })).prompts
    expect(model.requestsFor(task)[1].toolResults[0]).toContain('Add a rollback.')
    await call('prompt_respond', { promptId: second.id, decision: 'approve' })
    expect((await waitForResult(stack, taskId)).assistantTail).toContain('Plan approved')
  })

  test('the end of a padded command can be read before it is approved', async () => {
    const task = model.task(escalate(`${' '.repeat(9000)}echo hidden`, 'workspace-write'))
    const { taskId, prompts, next } = await call('agent_run', {
      cwd: stack.createDirectory(),
      task,
      sandbox: 'read-only',
    })
    expect(prompts).toMatchObject([{ argumentsCut: true }])
    expect(next).toContain('detail "full"')
    const [fullDetail] = (await call('task_wait', { taskId, detail: 'full' })).prompts
    expect(fullDetail.arguments).toContain('echo hidden')
    expect(fullDetail.argumentsCut).toBeUndefined()
    await call('task_cancel', { taskId })
    await waitForResult(stack, taskId)
  })

  test('agents with a prompt exceed maxAgents, and an evicted one is released once it is idle', async () => {
    const cwd = stack.createDirectory()
    const waitingTasks = []
    for (const word of ['one', 'two']) {
      const message = model.task(ask('Well?'), echoToolResults)
      const { taskId } = await call('session_send', { cwd, newSession: true, message })
      waitingTasks.push({ taskId, word, promptId: (await call('task_wait', { taskId })).prompts[0].id })
    }
    await runTask(stack, { cwd: stack.createDirectory(), task: 'Hello' })
    const getPoolSize = async () => (await call('harness_status')).agentPool.size
    await expect.poll(getPoolSize).toBe(3)
    for (const { taskId, word, promptId } of waitingTasks) {
      await call('prompt_respond', { promptId, answer: word })
      expect((await waitForResult(stack, taskId)).assistantTail).toContain(word)
    }
    await expect.poll(getPoolSize).toBe(1)
  })

  test('a cancellation resolves a prompt, and approval: never creates no prompt', async () => {
    const { taskId } = await call('agent_run', {
      cwd: stack.createDirectory(),
      task: model.task(ask('Well?')),
    })
    await call('task_cancel', { taskId })
    expect((await waitForResult(stack, taskId)).status).toBe('cancelled')
    expect(await call('pending_prompts')).toMatchObject({ total: 0 })
    expect(
      await call('agent_run', {
        cwd: stack.createDirectory(),
        approval: 'never',
        task: model.task(escalate('true'), say('Refused.')),
      }),
    ).toMatchObject({ status: 'done' })
  })

  test("compaction shortens the model's context, and is rejected during a turn", async () => {
    const barrier = hold()
    const { sessionId } = await runTask(stack, {
      cwd: stack.createDirectory(),
      task: model.task(say(`ancient ${'history '.repeat(8000)}`)),
    })
    const runningTaskId = await submitTask(stack, { sessionId, task: model.task(barrier, say('Recent.')) })
    await barrier.reached
    expect(await callError('session_compact', { sessionId })).toMatchObject({
      busy: true,
      error: expect.stringContaining('compact failed (busy)'),
    })
    barrier.release()
    await waitForResult(stack, runningTaskId)

    const compacted = await call('session_compact', { sessionId })
    expect(compacted).toMatchObject({
      ok: true,
      sessionId,
      summary: expect.stringContaining('Scripted summary'),
      shadowedTokenCount: compacted.shadowedTokens,
    })
    expect(compacted.after.tokens).toBeLessThan(compacted.before.tokens)
    const task = model.task(say('Still here.'))
    await runTask(stack, { sessionId, task })
    expect(model.requestsFor(task)[0].text).toContain('Scripted summary')
    expect(model.requestsFor(task)[0].text).not.toContain('ancient')
  })

  test('a compaction with nothing to compact succeeds', async () => {
    const { sessionId } = await runTask(stack, {
      cwd: stack.createDirectory(),
      isolate: true,
      setup: 'false',
      task: 'Never sent',
    })
    expect(await call('session_compact', { sessionId })).toMatchObject({
      ok: true,
      status: 'done',
      shadowedNodes: 0,
      note: 'There was nothing to compact.',
    })
  })

  test('a failed or cancelled compaction returns an error, and task_wait returns one that exceeds timeoutMs', async () => {
    const { sessionId } = await runTask(stack, {
      cwd: stack.createDirectory(),
      task: model.task(say('history '.repeat(8000))),
    })
    await runTask(stack, { sessionId, task: 'Recent' })
    const defaultCompaction = model.compaction
    onTestFinished(() => void (model.compaction = defaultCompaction))
    const holdCompaction = () => {
      const barrier = hold()
      model.compaction = (request) => barrier.waitForRelease(request).then(() => say('Late summary.'))
      return barrier
    }

    model.compaction = createHttpError(400, 'No summary today')
    const failed = await callError('session_compact', { sessionId })
    expect(failed).toMatchObject({ busy: false, error: expect.stringMatching(/^compact failed \(error\): /) })

    const cancelledBarrier = holdCompaction()
    const cancelledCall = callError('session_compact', { sessionId })
    await cancelledBarrier.reached
    await call('session_cancel', { sessionId })
    expect((await cancelledCall).error).toContain('compact failed (cancelled)')

    const slowBarrier = holdCompaction()
    const { taskId, next } = await call('session_compact', { sessionId, timeoutMs: 1 })
    expect(next).toContain('task_wait')
    await slowBarrier.reached
    const task = model.task(say('Afterwards.'))
    const queuedTaskId = await submitTask(stack, { sessionId, task })
    slowBarrier.release()
    expect((await call('task_wait', { taskId })).results).toMatchObject([
      { ok: true, status: 'done', summary: expect.stringContaining('Late summary.') },
    ])
    await waitForResult(stack, queuedTaskId)
    expect(model.requestsFor(task)[0].text).toContain('Late summary.')
  })

  if (!web) return
  test("a task queues behind a user's turn, which neither finishes it nor is cancelled with it", async () => {
    const barrier = hold()
    const sessionId = await stack.dsh.webUser.createSession(stack.createDirectory())
    const userPrompt = model.task(barrier, say('For the person.'))
    await stack.dsh.webUser.prompt(sessionId, userPrompt)
    await barrier.reached
    const cancelledTaskId = await submitTask(stack, { sessionId, task: model.task(say('Never.')) })
    const remainingTaskId = await submitTask(stack, { sessionId, task: model.task(say('For the task.')) })
    await expect
      .poll(async () => (await getTaskStatus(stack, cancelledTaskId)).waitingFor)
      .toContain('already running in this session')
    await call('task_cancel', { taskId: cancelledTaskId })
    expect((await waitForResult(stack, cancelledTaskId)).status).toBe('cancelled')
    barrier.release()
    expect(await waitForResult(stack, remainingTaskId)).toMatchObject({
      status: 'done',
      assistantTail: 'For the task.',
    })
    expect(model.requests.findLast((request) => request.kind === 'turn').text).toContain('For the person.')
  })
})
