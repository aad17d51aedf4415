import { createJSONRPCErrorResponse, JSONRPCServer } from 'json-rpc-2.0'
import { z } from 'zod'
import { methods, type Handlers, type Method } from '../../shared/bridge.ts'
import { AppError, getErrorMessage } from '../../shared/errors.ts'
import { classifyError } from '../dsh/versions.ts'

/** JSON-RPC's code for an application error. The `ErrorCode` is in the error's `data`. */
const APPLICATION_ERROR = 1

/** Registers the bridge methods. Each call validates its parameters, then awaits `waitUntilReady`. */
export function createRpcServer(handlers: Handlers, waitUntilReady: () => Promise<unknown>): JSONRPCServer {
  // Errors go to the daemon, which logs them.
  const server = new JSONRPCServer({ errorListener: () => {} })
  server.mapErrorToJSONRPCErrorResponse = (id, error) =>
    createJSONRPCErrorResponse(id, APPLICATION_ERROR, getErrorMessage(error), classifyError(error))
  for (const method of Object.keys(methods) as Method[]) {
    server.addMethod(method, async (input: unknown) => {
      const { data, error } = methods[method].params.safeParse(input)
      if (error) throw new AppError('invalid_input', z.prettifyError(error))
      await waitUntilReady()
      return handlers[method](data as never)
    })
  }
  return server
}
