import { Command } from 'commander'
import { getSidecarHome, expandPath } from '../../../shared/home.ts'
import { AuditLog, type AuditEntry } from '../../auth/audit.ts'
import { backupStore } from '../../database/open.ts'
import { formatExamples, parseCount, type JsonOption } from '../options.ts'
import { printNotice, printJson } from '../output.ts'
import { readStorePath, readStoreRows } from '../store-access.ts'
import { formatTable } from '../table.ts'

export const audit = new Command('audit')
  .description('show the audit log; works while the daemon is down')
  .option('-n, --limit <count>', 'maximum number of entries, counted from the latest', parseCount, 50)
  .option('--json', 'print JSON')
  .addHelpText('after', formatExamples('audit', 'audit -n 1000 --json'))
  .action(async ({ limit, json }: JsonOption & { limit: number }) => {
    const entries = await readStoreRows((store) => new AuditLog(store).listRecent(limit))
    if (json) printJson(entries)
    else if (entries.length === 0)
      printNotice(`The audit log in ${readStorePath(getSidecarHome())} is empty.`)
    else console.log(formatTable([['TIME (UTC)', 'ACTOR', 'ACTION', 'SUBJECT'], ...entries.map(formatRow)]))
  })

function formatRow({ at, actor, action, subject }: AuditEntry): string[] {
  const fields = Object.entries(subject).map(
    ([key, value]) => `${key}=${JSON.stringify(value).replace(/^"([^\s\\]+)"$/, '$1')}`,
  )
  return [new Date(at).toISOString().slice(0, 19).replace('T', ' '), actor, action, fields.join(' ')]
}

export const backup = new Command('backup')
  .description('back up the store of tasks and tokens; works while the daemon runs')
  .argument('<file>', 'the output file, which must not exist')
  .action((file: string) => {
    const [store, target] = [readStorePath(getSidecarHome()), expandPath(file)]
    backupStore(store, target)
    printNotice(
      `Saved ${target}. To restore it, stop the daemon, delete ${store} with its -wal and -shm files, and copy it there.`,
    )
  })
