import type { TurnReport } from '../../shared/turns.ts'
import type { SessionRegistry } from '../sessions/registry.ts'
import type { TaskEvents } from './events.ts'
import type { Task } from './task.ts'
import { addBestResult } from './candidates.ts'
import { countTokens } from './outcomes.ts'
import { addReport, collectWarnings, describeRestarts } from './record.ts'
import type { Transition } from './state-machine.ts'
import type { TaskRecord } from './documents.ts'

/**
 * The results of a task's effects since its last transition. The next transition saves them in the same
 * transaction. If it loses a race, they are discarded and the effects are repeated.
 */
export class TaskDraft {
  readonly task: Task
  record: TaskRecord
  readonly #events: TaskEvents
  readonly #registry: SessionRegistry
  #answer: string | undefined

  constructor(task: Task, events: TaskEvents, registry: SessionRegistry) {
    this.task = task
    this.#events = events
    this.#registry = registry
    this.record = events.repository.readText(task.id, 'record') ?? {}
  }

  addReport(report: TurnReport): void {
    const earlierAnswer = this.#events.repository.readText(this.task.id, 'answer')
    this.#answer = [earlierAnswer, report.text].filter(Boolean).join('\n\n')
    this.record = addReport(this.record, report, this.#answer)
  }

  async commit(transition: Exclude<Transition, { type: 'request_stop' }>): Promise<void> {
    const { task } = this
    const isShared = task.isShared && transition.type === 'finish'
    const uploadWarnings = isShared ? await this.#events.cluster?.uploadResult(task) : undefined
    if (uploadWarnings) this.record.warnings = [...uploadWarnings, ...(this.record.warnings ?? [])]
    const writeTask = () => {
      // The cluster can run a transition again.
      const record = { ...this.record }
      const updated = this.#applyTransition(transition, record)
      if (!updated) return undefined
      const message = transition.type === 'send_message' ? transition.message : undefined
      const result =
        transition.type === 'finish' && record.bestId
          ? addBestResult(this.#events, task.id, record, this.#answer)
          : { record, answer: this.#answer }
      this.#events.repository.writeTexts(task.id, { message, ...result })
      return updated
    }
    const onCommit = ([updated]: Task[]) => {
      if (updated && this.record.report && this.record.report.ending.kind !== 'discarded')
        this.#registry.markStored(task.sessionId)
    }
    await this.#events.commit('advanced', writeTask, { isShared, onCommit })
  }

  #applyTransition(
    transition: Exclude<Transition, { type: 'request_stop' }>,
    record: TaskRecord,
  ): Task | undefined {
    const { task } = this
    const repository = this.#events.repository
    const tokens = record.report ? countTokens(record.report.usage) : 0
    switch (transition.type) {
      case 'enter_phase':
        return repository.advance(task, { phase: transition.phase, tokens })
      case 'send_message': {
        record.late = undefined
        if (transition.isResume && task.heldSince !== null)
          record.outageResumeCount = (record.outageResumeCount ?? 0) + 1
        const resumed = task.resumed + Number(transition.isResume)
        return repository.advance(task, { phase: 'working', attempt: task.attempt + 1, resumed, tokens })
      }
      case 'enter_measuring':
        record.verdict = transition.outcome
        return repository.advance(task, { phase: 'measuring', tokens })
      case 'finish': {
        const { outcome, measurement } = transition
        Object.assign(record, {
          verdict: outcome,
          files: measurement.files,
          git: measurement.git,
          tampering: measurement.tampering,
        })
        record.warnings = [
          ...describeRestarts(task.isShared ? repository.readText(task.id, 'request')?.placement : undefined),
          ...measurement.warnings,
          ...(record.warnings ?? []),
          ...collectWarnings(
            repository.get(task.id) ?? task,
            record,
            repository.readText(task.id, 'expiredQuestionCount'),
          ),
        ]
        return repository.finish(task, outcome, tokens, record.model)
      }
    }
  }
}
