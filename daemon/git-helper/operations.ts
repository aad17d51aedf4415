import { writeBranch } from './branch.ts'
import { checkOutTree, rollBackCheckout } from './checkout.ts'
import { createClone, snapshotClone } from './clone.ts'
import { readFilePage } from './file-page.ts'
import { removeDirectories } from './files.ts'
import { writeInputFiles } from './input-files.ts'
import { inspectChanges, measureChanges, takeBaseline } from './measure.ts'
import { convertPatches, createCloneStore } from './migration.ts'
import { packChanges, planMerge, planUpdate } from './plans.ts'
import { computeSetupKey, prefetchSetup, restoreSetup, saveSetup } from './setup-cache.ts'
import { releaseSnapshotContext } from './snapshot-store.ts'

/** The operations that the daemon can request. Inputs and outputs are JSON. */
export const OPERATIONS = {
  takeBaseline,
  inspectChanges,
  measureChanges,
  releaseSnapshotContext,
  createClone,
  snapshotClone,
  planMerge,
  planUpdate,
  packChanges,
  checkOutTree,
  rollBackCheckout,
  writeBranch,
  writeInputFiles,
  readFilePage,
  computeSetupKey,
  restoreSetup,
  saveSetup,
  prefetchSetup,
  removeDirectories,
  createCloneStore,
  convertPatches,
}

export type Operation = keyof typeof OPERATIONS
export type Input<Name extends Operation> = Parameters<(typeof OPERATIONS)[Name]>[0]
export type Output<Name extends Operation> = Awaited<ReturnType<(typeof OPERATIONS)[Name]>>

export interface HelperRequest {
  operation: Operation
  input: unknown
}

export interface HelperResponse {
  output?: unknown
  /** `reason` is a lower-case clause, for use after a colon. */
  failure?: { reason: string; conflicts?: string[] }
}
