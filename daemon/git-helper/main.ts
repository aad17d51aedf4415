// The git helper: a worker process in a sandbox. `plugin/worker.ts` describes its line protocol.
import { createInterface } from 'node:readline'
import { OPERATIONS, type HelperRequest, type HelperResponse } from './operations.ts'
import { ConflictError, requestSignal } from './process.ts'

const abortControllers = new Map<string, AbortController>()

async function handleRequest(payload: string): Promise<HelperResponse> {
  const { operation, input } = JSON.parse(payload) as HelperRequest
  try {
    return { output: await OPERATIONS[operation](input as never) }
  } catch (error) {
    const conflicts = error instanceof ConflictError ? error.paths : undefined
    return { failure: { reason: (error as Error).message, conflicts } }
  }
}

createInterface({ input: process.stdin })
  .on('line', (line) => {
    const [requestId = ''] = line.split(' ', 1)
    if (line === requestId) return abortControllers.get(requestId)?.abort(new Error('it was interrupted'))
    const controller = new AbortController()
    abortControllers.set(requestId, controller)
    void requestSignal
      .run(controller.signal, handleRequest, line.slice(requestId.length))
      .then((response) => {
        abortControllers.delete(requestId)
        process.stdout.write(`${requestId} ${JSON.stringify(response)}\n`)
      })
  })
  .on('close', () => {
    for (const controller of abortControllers.values()) controller.abort()
    process.exit()
  })
