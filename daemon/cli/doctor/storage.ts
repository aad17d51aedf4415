import { describeUnknownData } from '../../changes/unknown-data.ts'
import { readStoreRows } from '../store-access.ts'
import { createWarning, type CheckContext, type Finding } from './finding.ts'

export function checkStorage({ home }: CheckContext): Promise<Finding[]> {
  return readStoreRows((store) => {
    const problem = describeUnknownData(home, store)
    return problem ? [createWarning(problem.message, problem.fix)] : []
  })
}
