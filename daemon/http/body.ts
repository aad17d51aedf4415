import type { IncomingMessage } from 'node:http'
import { getErrorMessage } from '../../shared/errors.ts'
import { findExceededLimit } from '../utils/json-limits.ts'
import { truncateEnd } from '../utils/text.ts'
import { HttpError, RpcCode } from '../mcp/wire.ts'

const decoder = new TextDecoder()

/** Enforces `maxBytes` on the bytes received, not only on Content-Length. An empty body is undefined. */
export async function readJson(request: IncomingMessage, maxBytes: number): Promise<unknown> {
  const text = decoder.decode(await readBytes(request, maxBytes))
  if (text === '') return undefined
  const exceededLimit = findExceededLimit(text)
  if (exceededLimit) {
    throw new HttpError(400, `The JSON ${exceededLimit}. Send a smaller request.`, {
      code: RpcCode.invalidRequest,
    })
  }
  try {
    return JSON.parse(text)
  } catch (error) {
    throw new HttpError(400, `The body is not valid JSON: ${truncateEnd(getErrorMessage(error), 200)}`, {
      code: RpcCode.parseError,
    })
  }
}

function readBytes(request: IncomingMessage, maxBytes: number): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const chunks: Buffer[] = []
    let byteCount = 0
    const rejectTooLarge = () => {
      request.off('data', onData)
      chunks.length = 0
      reject(
        new HttpError(
          413,
          `The body is over ${maxBytes} bytes (maxBodyBytes). Put long text in a file, and name the file.`,
        ),
      )
    }
    const onData = (chunk: Buffer) =>
      (byteCount += chunk.length) > maxBytes ? rejectTooLarge() : chunks.push(chunk)
    request.on('data', onData)
    request.on('end', () => resolve(Buffer.concat(chunks)))
    request.on('error', () =>
      reject(new HttpError(400, 'The connection closed before the body was complete.')),
    )
    if (Number(request.headers['content-length']) > maxBytes) rejectTooLarge()
  })
}
