import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import type { AddressInfo } from 'node:net'
import { readRequest, sendReply } from './model-protocol.ts'
import { Barrier, createHttpError, say, type ModelRequest, type Reply, type Step } from './steps.ts'

export * from './steps.ts'

/**
 * A scripted model server without per-session state: the last marker in a conversation selects the script,
 * and the number of assistant messages after it selects the step. Sessions can therefore share a script, and
 * it continues after a crash, a retry or a message without a marker.
 */
export class Model {
  /** All received requests; empty if `record` is false. */
  readonly requests: ModelRequest[] = []
  /** Used when a conversation has no script or no remaining step. */
  fallback: Step = say('Done.')
  title: Step = say('Scripted title')
  compaction: Step = say('Scripted summary of the conversation so far.')
  /** While it is set and returns a reply, that replaces the script's. */
  fault: ((request: ModelRequest) => Reply | undefined) | undefined
  /** The tokens that all responses have reported. */
  billedTokenCount = 0

  readonly #shouldRecord: boolean
  readonly #scripts = new Map<string | undefined, (Step | Barrier)[]>()
  readonly #server = createServer((request, response) => void this.#handleRequest(request, response))

  constructor({ record = true } = {}) {
    this.#shouldRecord = record
  }

  async start(): Promise<this> {
    // Node's default timeout would close the idle connections of a suspended dsh and cause a retry.
    this.#server.keepAliveTimeout = 0
    await once(this.#server.listen(0, '127.0.0.1'), 'listening')
    return this
  }

  async close(): Promise<void> {
    const closed = once(this.#server.close(), 'close')
    this.#server.closeAllConnections()
    await closed
  }

  get url(): string {
    return `http://127.0.0.1:${(this.#server.address() as AddressInfo).port}`
  }

  /** Environment variables that route dsh's requests to this server. */
  get env() {
    return {
      DEEPSEEK_API_KEY: 'scripted-model-key',
      DEEPSEEK_BASE_URL: this.url,
      DEEPSEEK_SEARCH_BASE_URL: this.url,
      DSH_TELEMETRY_DISABLED: '1',
    }
  }

  /** Registers `script` and returns the task text that selects it. A leading string is the text's prefix. */
  task(...script: (string | Step | Barrier)[]): string {
    const marker = `[script ${randomBytes(6).toString('hex')}]`
    this.#scripts.set(
      marker,
      script.filter((step) => typeof step !== 'string'),
    )
    return `${script.find((step) => typeof step === 'string') ?? 'Follow the script.'} ${marker}`
  }

  /** Returns the answered and held requests of the script in `task`. */
  requestsFor(task: string): ModelRequest[] {
    return this.requests.filter(({ kind, marker }) => kind === 'turn' && marker && task.includes(marker))
  }

  async #handleRequest(incoming: IncomingMessage, response: ServerResponse): Promise<void> {
    const reply = await this.#selectReply(incoming).catch((error) =>
      createHttpError(400, `The script threw: ${error}`),
    )
    const tokenCount = await sendReply(response, reply)
    this.billedTokenCount += tokenCount
  }

  async #selectReply(incoming: IncomingMessage): Promise<Reply> {
    if (incoming.url !== '/chat/completions')
      return createHttpError(404, `No scripted response for ${incoming.url}`)
    const request = await readRequest(incoming)
    if (this.#shouldRecord) this.requests.push(request)
    const fault = this.fault?.(request)
    if (fault) return fault
    const step = request.kind === 'turn' ? await this.#getNextStep(request) : this[request.kind]
    return typeof step === 'function' ? step(request) : step
  }

  async #getNextStep(request: ModelRequest): Promise<Step> {
    let stepIndex = 0
    for (const step of this.#scripts.get(request.marker) ?? []) {
      if (step instanceof Barrier) {
        if (stepIndex === request.step) await step.waitForRelease(request)
      } else if (stepIndex++ === request.step) return step
    }
    return this.fallback
  }
}

export const startModel = (options?: { record?: boolean }) => new Model(options).start()
