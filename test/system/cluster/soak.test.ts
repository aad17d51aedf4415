import { expect, test } from 'vitest'
import { CLUSTER_FAULTS, runClusterSoak } from '../../../scripts/harness/soak/cluster-soak.ts'

test(
  'a short soak test with every fault loses no task, and accepts one result for each',
  { timeout: 900_000 },
  async () => {
    const faultNames = Object.keys(CLUSTER_FAULTS)
    const { violations, faults, finishedCount } = await runClusterSoak({
      seed: 1,
      taskCount: 60,
      faultCount: faultNames.length,
    })

    expect(violations).toEqual([])
    expect(faults.sort()).toEqual(faultNames.sort())
    expect(finishedCount).toBe(60)
  },
)
