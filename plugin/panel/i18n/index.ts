import { createContext, useContext } from 'react'
import { en } from './en.ts'
import { zh } from './zh.ts'

export const selectMessages = (language: string) => (language.startsWith('zh') ? zh : en)

export const MessagesContext = createContext(en)

/** Returns the UI messages for the active locale. */
export const useMessages = () => useContext(MessagesContext)
