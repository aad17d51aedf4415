import type { WebhookEvent } from '../config/schema.ts'
import { isFinished, isLocal, type Task } from '../tasks/task.ts'
import { createDeliveryWorker, type DeliveryWorker, type DeliveryOutcome } from './delivery-worker.ts'
import { Outbox, type OutboxMessage } from './outbox.ts'
import { buildFinishedBody, buildPromptBody, buildProviderBody } from './payloads.ts'
import type { Receiver } from './receivers.ts'
import type { DaemonDependencies } from '../dependencies.ts'

interface WebhookDeps extends Pick<DaemonDependencies, 'config' | 'log' | 'store' | 'tasks' | 'providers'> {
  recordDelivery: (receiver: string, outcome: DeliveryOutcome) => void
}

/** Creates deliveries for finished tasks and for prompts, and runs one `DeliveryWorker` per receiver. */
export function createWebhookService({ config, log, store, tasks, providers, recordDelivery }: WebhookDeps) {
  const outbox = new Outbox(store)
  /** Receivers for which a dropped delivery has been logged since their last successful one. */
  const droppingReceivers = new Set<string>()
  let workers: DeliveryWorker[] = []
  let isStarted = false
  let workersStopped: Promise<unknown> = Promise.resolve()

  tasks.events.addFinishHook(enqueueFinished)
  tasks.events.on('changed', (task, change) => {
    if (change === 'finished') notifyWorkers()
    if (change === 'prompt' && isLocal(task) && workers.length > 0) updateOutbox(() => enqueuePrompts(task))
  })

  for (const change of ['unavailable', 'recovered'] as const)
    providers.on(change, (outage) => {
      const event = `provider.${change}` as const
      updateOutbox(() =>
        enqueueEvent(event, { taskId: '', promptId: null, body: buildProviderBody(event, outage) }),
      )
    })

  /**
   * Also resets the backoff. A reload enables the disabled receivers; a restart does not. Deliveries for a
   * removed receiver stay until they expire, in case it is re-added.
   */
  function setReceivers(receivers: Receiver[]): void {
    const workerDeps = { store, log, outbox, recordOutcome, deleteExpired }
    void stopWorkers()
    workers = receivers.map((receiver) => createDeliveryWorker(receiver, workerDeps))
    const excluded = isStarted ? [] : receivers
    isStarted = true
    updateOutbox(() => {
      outbox.enableReceivers(excluded)
      deleteExpired()
    })
  }

  /** Returns the number of undelivered webhooks per receiver. */
  function countBacklog(): Map<string, number> {
    const zeroCounts = workers.map(({ receiver }) => [receiver.name, 0] as const)
    const counts = outbox.listBacklogs().map(({ receiver, count }) => [receiver, count] as const)
    return new Map([...zeroCounts, ...counts])
  }

  function enqueueFinished(task: Task): void {
    outbox.removePrompts(task.id, [])
    if (task.kind !== 'task' || task.candidateOf !== null || workers.length === 0) return
    const body = buildFinishedBody(task, tasks.readRecord(task))
    enqueueEvent('task.finished', { taskId: task.id, promptId: null, body }, task.caller)
  }

  function enqueuePrompts(task: Task): void {
    // Read from the repository, to detect a task that finished in the same transaction.
    const storedTask = tasks.events.repository.get(task.id)
    if (!storedTask || isFinished(storedTask)) return
    const prompts = tasks.listPrompts(task)
    outbox.removePrompts(
      task.id,
      prompts.map(({ id }) => id),
    )
    for (const prompt of prompts) {
      if (!outbox.claimPrompt(task.id, prompt.id)) continue
      const body = buildPromptBody(task, prompt)
      enqueueEvent('task.needs_answer', { taskId: task.id, promptId: prompt.id, body }, task.caller)
    }
  }

  /** `caller` is undefined for an event that belongs to no task. */
  function enqueueEvent(event: WebhookEvent, message: OutboxMessage, caller?: string): void {
    for (const { receiver } of workers) {
      if (!receiver.events.includes(event)) continue
      if (caller !== undefined && receiver.callers && !receiver.callers.includes(caller)) continue
      const droppedCount = outbox.add(receiver.name, message, config().maxWebhookBacklog)
      for (let index = 0; index < droppedCount; index++) recordOutcome(receiver.name, 'dropped')
    }
  }

  function deleteExpired(): void {
    const cutoff = Date.now() - config().webhookTtlMs
    for (const receiver of outbox.removeOlderThan(cutoff)) recordOutcome(receiver, 'dropped')
  }

  function recordOutcome(receiver: string, outcome: DeliveryOutcome): void {
    recordDelivery(receiver, outcome)
    if (outcome === 'delivered') droppingReceivers.delete(receiver)
    if (outcome !== 'dropped' || droppingReceivers.has(receiver)) return
    droppingReceivers.add(receiver)
    log.error(
      { receiver },
      'Undelivered webhooks are being dropped, oldest first. Repair the receiver, or raise webhookTtlMs and maxWebhookBacklog.',
    )
  }

  function updateOutbox(update: () => void): void {
    store
      .write(update)
      .catch((err: unknown) => log.error({ err }, 'the webhook outbox could not be updated'))
      .finally(notifyWorkers)
  }

  function notifyWorkers(): void {
    for (const worker of workers) worker.notify()
  }

  /** The webhook of a task that finishes after this is stored, and sent when its worker next starts. */
  async function stopWorkers(): Promise<void> {
    workersStopped = Promise.all([workersStopped, ...workers.map((worker) => worker.stop())])
    await workersStopped
  }

  return { setReceivers, countBacklog, stopWorkers }
}
