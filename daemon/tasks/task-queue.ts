import { EmptyBTree, type ISortedMap } from 'sorted-btree'
import type { Task } from './task.ts'

/** Tasks in submission order, keyed by `seq`. */
export type TaskQueue = ISortedMap<number, Task>

// The class is a CommonJS default export, which Node and bundlers import differently.
export const createTaskQueue = (): TaskQueue => EmptyBTree.clone() as TaskQueue
