import { existsSync, mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { dirname } from 'node:path'
import { constants, zstdCompressSync, zstdDecompressSync } from 'node:zlib'
import { requireService } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import { listStoredSessions } from '../dsh/versions.ts'

const ZSTD_MAGIC = Buffer.from('28b52ffd', 'hex')

/**
 * Changes the working directory of a stored session that is not live to `cwd`. dsh has no API for that: `cwd` is in
 * the log's header and determines its path. An interrupted call is completed by the next one.
 */
export async function relocateStoredLog(ctx: Context, id: string, cwd: string): Promise<void> {
  const getLogPath = (directory: string) => {
    const location = requireService(ctx, 'sessionPersistence').locate?.({ id, cwd: directory })
    return location?.kind === 'jsonl' ? location.path : undefined
  }
  const target = getLogPath(cwd)
  if (!target || existsSync(target)) return
  const previousCwd = (await listStoredSessions(ctx)).find(({ header }) => header.id === id)?.header.cwd
  const source = previousCwd && getLogPath(previousCwd)
  const stagingPath = `${target}.new`
  if (source && existsSync(source)) {
    mkdirSync(dirname(target), { recursive: true, mode: 0o700 })
    writeFileSync(stagingPath, replaceHeaderCwd(readFileSync(source), cwd), { mode: 0o600, flush: true })
    // First, because dsh rejects an id that has two logs.
    rmSync(source)
  }
  if (existsSync(stagingPath)) renameSync(stagingPath, target)
}

/** The header is the first line of a plain log, and the first frame of a compressed one. */
function replaceHeaderCwd(log: Buffer, cwd: string): Buffer {
  const isCompressed = log.subarray(0, ZSTD_MAGIC.length).equals(ZSTD_MAGIC)
  const index = isCompressed ? log.indexOf(ZSTD_MAGIC, 1) : log.indexOf('\n') + 1
  const headerEnd = index > 0 ? index : log.length
  const header = log.subarray(0, headerEnd)
  const fields = JSON.parse(String(isCompressed ? zstdDecompressSync(header) : header)) as object
  const line = Buffer.from(`${JSON.stringify({ ...fields, cwd })}\n`)
  const params = { [constants.ZSTD_c_checksumFlag]: 1 }
  return Buffer.concat([isCompressed ? zstdCompressSync(line, { params }) : line, log.subarray(headerEnd)])
}
