import { readSync } from 'node:fs'
import type { Readable } from 'node:stream'
import { StringDecoder } from 'node:string_decoder'
import { getErrno } from '../../shared/errors.ts'

const chunk = Buffer.alloc(1 << 16)

/**
 * Passes the text of `pipe` to `onText`. Returns a function that flushes pending data synchronously: Node
 * polls descriptors in no fixed order, so output can arrive after a later response or exit event.
 */
export function followStream(pipe: Readable, onText: (text: string) => void): () => void {
  const decoder = new StringDecoder()
  const emitText = (bytes: Buffer) => onText(decoder.write(bytes))
  pipe.on('data', emitText)
  return () => {
    // oxlint-disable-next-line no-underscore-dangle -- Node has no public way to read a pipe synchronously
    const handle = (pipe as Readable & { _handle: { fd: number } | null })._handle
    if (!handle) return
    try {
      for (let byteCount; (byteCount = readSync(handle.fd, chunk)) > 0;)
        emitText(chunk.subarray(0, byteCount))
    } catch (error) {
      if (getErrno(error) !== 'EAGAIN') throw error
    }
  }
}
