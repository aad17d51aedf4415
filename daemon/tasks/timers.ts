import type { TurnStatus } from '../../shared/turns.ts'
import { scheduleAt } from '../utils/timers.ts'
import type { Config } from '../config/schema.ts'

const STALL_TICKS = 10

interface TimerCallbacks {
  onStalled(): void
  onPromptExpired(promptId: string): void
}

export function getPromptDeadline(askedAt: number, { promptTimeoutMs }: Config): number | undefined {
  return promptTimeoutMs > 0 ? askedAt + promptTimeoutMs : undefined
}

/** The stall timer and prompt timers of one running task. They run only while a turn status is available. */
export class TaskTimers {
  readonly #config: () => Config
  readonly #callbacks: TimerCallbacks
  #activity: number | undefined
  #cancelStall: (() => void) | undefined
  #cancelDeadlines: (() => void)[] = []

  constructor(config: () => Config, callbacks: TimerCallbacks) {
    this.#config = config
    this.#callbacks = callbacks
  }

  /** An undefined `status` cancels all timers. */
  update(status: TurnStatus | undefined): void {
    const config = this.#config()
    for (const cancel of this.#cancelDeadlines) cancel()
    this.#cancelDeadlines = (status?.prompts ?? []).flatMap(({ id, askedAt }) => {
      const deadline = getPromptDeadline(askedAt, config)
      return deadline === undefined ? [] : scheduleAt(deadline, () => this.#callbacks.onPromptExpired(id))
    })

    const canStall =
      status &&
      config.stallTimeoutMs > 0 &&
      status.state !== 'pending' &&
      !status.toolRunning &&
      status.prompts.length === 0 &&
      status.heldRequests.length === 0
    if (!canStall || status.activity !== this.#activity) {
      this.#cancelStall?.()
      this.#cancelStall = undefined
    }
    if (canStall && !this.#cancelStall) this.#scheduleTick(config.stallTimeoutMs / STALL_TICKS, STALL_TICKS)
    this.#activity = status?.activity
  }

  /** Counts ticks, not elapsed time, so that a suspended daemon first reads its pending notifications. */
  #scheduleTick(tickMs: number, remainingTicks: number): void {
    this.#cancelStall = scheduleAt(Date.now() + tickMs, () =>
      remainingTicks > 1 ? this.#scheduleTick(tickMs, remainingTicks - 1) : this.#callbacks.onStalled(),
    )
  }
}
