import { once } from 'node:events'
import { createCaller } from '../../auth/caller.ts'
import type { ChangeService } from '../../changes/change-service.ts'
import type { Config } from '../../config/schema.ts'
import type { Store } from '../../database/store.ts'
import type { RepositoryService } from '../../repositories/service.ts'
import type { TaskRequest } from '../../tasks/documents.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import { isLocal, type Task } from '../../tasks/task.ts'
import { catchHelperError } from '../../changes/helper-client.ts'
import type { ClusterLink } from '../link.ts'
import { CLONE_KIND, type CloneSnapshot } from './change-records.ts'
import type { FileTransfer } from './file-transfer.ts'
import type { ClusterOutbox } from './outbox.ts'
import type { RecordTable } from './record-table.ts'
import type { RecordKind } from './record.ts'

interface Dependencies {
  config: () => Config
  store: Store
  link: ClusterLink
  events: TaskEvents
  changes: ChangeService
  repositories: RepositoryService
  files: FileTransfer
  outbox: ClusterOutbox
  table: RecordTable
  cloneKind: RecordKind<CloneSnapshot>
}

/** Moves the work of finished tasks between nodes, through the database. */
export class SharedChanges {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Returns the warnings for the task's result. */
  async uploadResult(task: Task): Promise<string[]> {
    const { config, store, link, events, changes, files } = this.#dependencies
    const { grant } = events.repository.readText(task.id, 'request') as TaskRequest
    const packError = await changes
      .packClone({ ...task, roots: createCaller(grant, config()).roots })
      .catch(catchHelperError)
    if (packError) await store.write(() => changes.clones.repository.markUnshared(task.workdir))
    if (!link.isAvailable) await once(link, 'available')
    await files.uploadObjects(task)
    await files.uploadPatch(task)
    return packError
      ? [`Only node ${link.nodeName} can push or continue this work: ${packError.reason}.`]
      : []
  }

  /** Gives this node the patch and the objects of one task. */
  async downloadTask(task: Task): Promise<void> {
    const { changes, files } = this.#dependencies
    if (!isLocal(task) && changes.repository.find(task.id)) await files.download(task)
  }

  /** Gives this node all the recorded changes of the task's session, unless it has the clone itself. */
  async downloadSession(task: Task): Promise<void> {
    const { store, link, events, changes, files, outbox, table, cloneKind } = this.#dependencies
    if (!changes.clones.repository.find(task.workdir)?.archived) return
    link.requireAvailable()
    // A run that this node abandoned may have changed the rows.
    const record = await table.find<CloneSnapshot>(CLONE_KIND, task.sessionId)
    if (record?.value) await store.write(() => outbox.importRecords(() => cloneKind.write(record)))
    for (const { taskId, sourceId } of changes.repository.listInClone(task.workdir)) {
      const source = sourceId === null ? events.find(taskId) : undefined
      if (sourceId === null && !(source && isLocal(source))) await files.download({ ...task, id: taskId })
    }
    await files.download({ ...task, id: task.sessionId })
  }

  /** Gives this node the commits that the clone of `task` started from. */
  async fetchOrigin(task: Task): Promise<void> {
    const { changes, repositories } = this.#dependencies
    const clone = changes.clones.repository.find(task.workdir)
    if (!clone?.archived) return
    await repositories.ensureFetched(task.cwd, clone.base ?? undefined)
    await repositories.ensureCheckout(task.cwd)
  }
}
