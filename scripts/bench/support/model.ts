// Runs the scripted model in a worker thread, so that streaming does not delay a probe.
import { once } from 'node:events'
import { isMainThread, parentPort, Worker } from 'node:worker_threads'
import { startModel, type Reply } from '../../harness/model.ts'

export class ModelThread {
  env: NodeJS.ProcessEnv = {}
  readonly #worker = new Worker(import.meta.filename)

  async start(): Promise<this> {
    ;[this.env] = await once(this.#worker, 'message')
    return this
  }

  /** See `Model.task`. Calls must not overlap. */
  async task(...steps: Reply[]): Promise<string> {
    this.#worker.postMessage(steps, [])
    return (await once(this.#worker, 'message'))[0]
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#worker.terminate()
  }
}

if (!isMainThread) {
  const model = await startModel({ record: false })
  parentPort?.on('message', (steps: Reply[]) => parentPort?.postMessage(model.task(...steps), []))
  parentPort?.postMessage(model.env, [])
}
